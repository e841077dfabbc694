// Text as editors and spreadsheets save it, and as messages may show it.

#ifndef PIPELOOM_SUPPORT_TEXT_H_
#define PIPELOOM_SUPPORT_TEXT_H_

#include <cstddef>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace pipeloom {

// Whether `byte` goes on with a UTF-8 character that began before it.
constexpr bool IsContinuation(char byte) { return (byte & 0xC0) == 0x80; }

// Turns UTF-16 or UTF-32 of either byte order into UTF-8, and drops a byte
// order mark. Other bytes pass through, so a title in an older code page does
// no harm. Returns InvalidArgument for binary data and for cut-off UTF-16.
absl::StatusOr<std::string> DecodeText(std::string bytes);

// Lines end at LF, CRLF or CR. Columns count characters. Both start at 1.
struct TextPosition {
  int line = 1;
  int column = 1;
};
TextPosition PositionOf(std::string_view text, size_t offset);

// `text` as valid UTF-8 without control characters: each such character or
// stray byte becomes U+FFFD.
std::string Printable(std::string_view text);

// Printable `text` between double quotes, cut short if it is long.
std::string Quoted(std::string_view text);

}  // namespace pipeloom

#endif  // PIPELOOM_SUPPORT_TEXT_H_

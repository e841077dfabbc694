// The pieces that messages and reports are built from.

#ifndef PIPELOOM_SUPPORT_STRINGS_H_
#define PIPELOOM_SUPPORT_STRINGS_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace pipeloom {

// "1 rank", "4 ranks".
std::string Count(int64_t count, const char* one, const char* many);

// The shortest JSON number that reads back as `value`, or null if not finite.
std::string ExactNumber(double value);

// For people: "33", "18.53", "1.25e-07".
std::string Number(double value);
// "27.3%" for 0.2727.
std::string Percent(double share);
// "27 -> 30 (+11.1%)", or "27 (same)".
std::string Trend(double was, double now,
                  const std::function<std::string(double)>& text = Number);

// The number of characters in UTF-8 `text`.
int Length(std::string_view text);

// Wraps `text` in an ANSI style, such as "1;31", if `color` is set.
std::string Styled(const std::string& text, const char* style, bool color);

// Lines up `rows` in columns. `align` has an 'l' or an 'r' for each column.
std::string Table(const std::vector<std::vector<std::string>>& rows,
                  std::string_view align);

// For the content or a quoted attribute of an XML or HTML element. `text` must
// be printable, but for line ends.
std::string EscapeXml(const std::string& text);

// Which of `formats` a file's ending stands for, in any letter case. The error
// suggests passing `option`.
absl::StatusOr<std::string> FormatOfEnding(
    const std::string& path, const std::vector<std::string>& formats,
    const char* option);

// The one of `names` that `word` is a misspelling of, if any.
std::optional<std::string_view> Nearest(
    std::string_view word, const std::vector<std::string_view>& names);

// The same error and payloads, with `place` before its message.
absl::Status WithPlace(std::string_view place, const absl::Status& error);

}  // namespace pipeloom

#endif  // PIPELOOM_SUPPORT_STRINGS_H_

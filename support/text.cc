#include "support/text.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"

namespace pipeloom {
namespace {

using std::string_view_literals::operator""sv;

constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";
constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

bool IsSurrogate(uint32_t point) { return point >= 0xD800 && point < 0xE000; }

void AppendUtf8(uint32_t point, std::string& out) {
  constexpr uint32_t kLeads[] = {0, 0xC0, 0xE0, 0xF0};
  const int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
  out += static_cast<char>(kLeads[more] | point >> (6 * more));
  for (int i = more - 1; i >= 0; --i)
    out += static_cast<char>(0x80 | (point >> (6 * i) & 0x3F));
}

// The length of the printable character that starts `text`, or 0.
size_t PrintableLength(std::string_view text) {
  constexpr uint32_t kSmallest[] = {0, 0xA0, 0x800, 0x10000};
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7F;
  const size_t more = (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0);
  if (more == 0 || lead >= 0xF8 || more >= text.size()) return 0;
  uint32_t point = lead & (0x3F >> more);
  for (size_t i = 1; i <= more; ++i) {
    if (!IsContinuation(text[i])) return 0;
    point = point << 6 | (text[i] & 0x3F);
  }
  const bool valid = point >= kSmallest[more] && point <= 0x10FFFF &&
                     !IsSurrogate(point) && point != 0xFFFE && point != 0xFFFF;
  return valid ? more + 1 : 0;
}

absl::StatusOr<std::string> FromWide(std::string_view bytes, size_t width,
                                     bool big_endian) {
  const auto broken = [&] {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the file starts as UTF-%d text, but is cut off or damaged",
        8 * width));
  };
  if (bytes.size() % width != 0) return broken();
  size_t at = 0;
  const auto next_unit = [&] {
    uint32_t unit = 0;
    for (size_t i = 0; i < width; ++i) {
      const size_t byte = at + (big_endian ? i : width - 1 - i);
      unit = unit << 8 | static_cast<unsigned char>(bytes[byte]);
    }
    at += width;
    return unit;
  };
  std::string text;
  text.reserve(bytes.size() / width);
  while (at < bytes.size()) {
    uint32_t point = next_unit();
    if (width == 2 && point >> 10 == 0x36 && at < bytes.size()) {
      const uint32_t low = next_unit();
      if (low >> 10 != 0x37) return broken();
      point = 0x10000 + ((point & 0x3FF) << 10 | (low & 0x3FF));
    }
    if (IsSurrogate(point) || point > 0x10FFFF) return broken();
    AppendUtf8(point, text);
  }
  return text;
}

// Without a mark, the zero bytes of the first two characters tell.
absl::StatusOr<std::string> ToUtf8(std::string bytes) {
  std::string zeros;
  for (char byte : bytes.substr(0, 4)) zeros += byte == 0 ? '0' : 'x';
  if (bytes.starts_with("\xFF\xFE\0\0"sv) || zeros == "x000")
    return FromWide(bytes, 4, false);
  if (bytes.starts_with("\0\0\xFE\xFF"sv) || zeros == "000x")
    return FromWide(bytes, 4, true);
  if (bytes.starts_with("\xFF\xFE") || zeros == "x0x0")
    return FromWide(bytes, 2, false);
  if (bytes.starts_with("\xFE\xFF") || zeros == "0x0x")
    return FromWide(bytes, 2, true);
  return bytes;
}

}  // namespace

absl::StatusOr<std::string> DecodeText(std::string bytes) {
  if (bytes.starts_with("PK\3\4") || bytes.starts_with("\xD0\xCF\x11\xE0")) {
    return absl::InvalidArgumentError(
        "this is a workbook or a zip archive, not text; save it as CSV");
  }
  if (bytes.starts_with("\x1F\x8B")) {
    return absl::InvalidArgumentError(
        "this file is compressed with gzip; unpack it first");
  }
  absl::StatusOr<std::string> text = ToUtf8(std::move(bytes));
  if (!text.ok()) return text;
  size_t marks = 0;
  while (std::string_view(*text).substr(marks).starts_with(kUtf8Mark))
    marks += kUtf8Mark.size();
  text->erase(0, marks);
  if (const size_t zero = text->find('\0'); zero != std::string::npos) {
    return absl::InvalidArgumentError(
        absl::StrFormat("this is binary data, not text: line %d has a NUL byte",
                        PositionOf(*text, zero).line));
  }
  return text;
}

TextPosition PositionOf(std::string_view text, size_t offset) {
  TextPosition position;
  for (size_t i = 0; i < std::min(offset, text.size()); ++i) {
    if (text[i] == '\n' || (text[i] == '\r' && text.substr(i + 1, 1) != "\n")) {
      position = {position.line + 1, 1};
    } else {
      position.column += !IsContinuation(text[i]);
    }
  }
  return position;
}

std::string Printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const size_t length = PrintableLength(text);
    shown += length == 0 ? kReplacement : text.substr(0, length);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return shown;
}

std::string Quoted(std::string_view text) {
  size_t shown = std::min<size_t>(text.size(), 48);
  while (shown > 0 && shown < text.size() && IsContinuation(text[shown]))
    --shown;
  return absl::StrFormat("\"%s%s\"", Printable(text.substr(0, shown)),
                         shown < text.size() ? "..." : "");
}

}  // namespace pipeloom

#include "support/text.h"

#include <rapidjson/encodedstream.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/stringbuffer.h>

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"

namespace pipeloom {
namespace {

constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";
constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

// The length of the printable character that starts `text`, or 0.
size_t PrintableLength(std::string_view text) {
  rapidjson::MemoryStream in(text.data(), text.size());
  unsigned point = 0;
  if (!rapidjson::UTF8<>::Decode(in, &point)) return 0;
  const bool control = point < 0x20 || (point >= 0x7F && point < 0xA0);
  return control || point == 0xFFFE || point == 0xFFFF ? 0 : in.Tell();
}

absl::StatusOr<std::string> ToUtf8(std::string bytes) {
  // The stream reads one unit ahead, so it needs room past the text's end.
  const size_t size = bytes.size();
  bytes.append(4, ' ');
  rapidjson::MemoryStream raw(bytes.data(), bytes.size());
  rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> in(raw);
  if (in.GetType() == rapidjson::kUTF8) return std::move(bytes.erase(size));
  const size_t width = in.GetType() < rapidjson::kUTF32LE ? 2 : 4;
  using Wide = rapidjson::AutoUTF<unsigned>;
  rapidjson::StringBuffer out;
  bool whole = size % width == 0;
  while (whole && raw.Tell() <= size)
    whole = rapidjson::Transcoder<Wide, rapidjson::UTF8<>>::Transcode(in, out);
  if (whole) return std::string(out.GetString(), out.GetSize());
  return absl::InvalidArgumentError(absl::StrFormat(
      "the file starts as UTF-%d text, but is cut off or damaged", 8 * width));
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

#include "ir/src/formats/stored.h"

#include <google/protobuf/util/json_util.h>

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "support/json.h"

namespace pipeloom::formats {
namespace {

namespace pb = google::protobuf;

Diagnostic Syntax(std::string message, std::string remedy = "") {
  return {.message = std::move(message), .remedy = std::move(remedy)};
}

std::optional<Diagnostic> CheckHeader(const stored::Header& header,
                                      StoredFormat expected) {
  const std::string_view format = expected.name;
  if (header.format() != format || header.version() < 1) {
    return Syntax(
        header.format().empty() ? "the file does not say what it holds"
        : header.format() == format
            ? "the file has no format version"
            : absl::StrFormat("the file holds a %s, not a \"%s\"",
                              Quoted(header.format()), format),
        absl::StrFormat(R"(expected "format": "%s" and "version": %d)", format,
                        expected.latest_version));
  }
  if (header.version() <= expected.latest_version) return std::nullopt;
  return Diagnostic{
      .code = DiagnosticCode::kVersion,
      .message = absl::StrFormat(
          "the file has format version %d, which is newer than version %d, the "
          "latest that pipeloom %s reads",
          header.version(), expected.latest_version, PIPELOOM_VERSION),
      .remedy = "install a newer pipeloom"};
}

// The status is protobuf's own type in 3.21, and Abseil's later.
template <typename Status>
std::string Reason(const Status& status) {
  return Printable(std::string(status.message()).substr(0, 300));
}

}  // namespace

std::optional<Diagnostic> DecodeBinary(std::string_view bytes,
                                       StoredFormat format,
                                       pb::Message& message) {
  Diagnostic damaged = Syntax("the binary file is cut off or damaged");
  if (bytes.size() >= size_t{1} << 31) return damaged;
  const int size = static_cast<int>(bytes.size());
  if (stored::Header header; !header.ParseFromArray(bytes.data(), size)) {
    return damaged;
  } else if (auto fault = CheckHeader(header, format)) {
    return fault;
  }
  if (!message.ParseFromArray(bytes.data(), size)) return damaged;
  const size_t with_unknown_fields = message.ByteSizeLong();
  message.DiscardUnknownFields();
  if (message.ByteSizeLong() == with_unknown_fields) return std::nullopt;
  return Syntax("the binary file has fields that its format version does not");
}

std::optional<Diagnostic> DecodeJson(const std::string& text,
                                     StoredFormat format,
                                     pb::Message& message) {
  if (const std::optional<JsonFault> fault =
          FindJsonFault(text, /*in_any_case=*/true)) {
    Diagnostic diagnostic = Syntax(fault->message);
    if (fault->offset) diagnostic.span = TextSpan{*fault->offset, 1};
    return diagnostic;
  }
  // A newer version's fields are unknown, so the header has the first word.
  stored::Header header;
  std::optional<std::string> reason = DecodeJsonHeader(text, header);
  if (!reason) {
    if (auto fault = CheckHeader(header, format)) return fault;
    const auto status = pb::util::JsonStringToMessage(text, &message);
    if (status.ok()) return std::nullopt;
    reason = Reason(status);
  }
  return Syntax(absl::StrFormat("not a %s: %s", format.name, *reason));
}

std::optional<std::string> DecodeJsonHeader(const std::string& text,
                                            stored::Header& header) {
  pb::util::JsonParseOptions lenient;
  lenient.ignore_unknown_fields = true;
  const auto status = pb::util::JsonStringToMessage(text, &header, lenient);
  if (status.ok()) return std::nullopt;
  return Reason(status);
}

absl::StatusOr<std::string> EncodeBinary(const pb::Message& message) {
  std::string bytes;
  if (message.SerializeToString(&bytes)) return bytes;
  return absl::ResourceExhaustedError("too large for a protobuf file");
}

absl::StatusOr<std::string> EncodeJson(const pb::Message& message) {
  pb::util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.preserve_proto_field_names = true;
  std::string text;
  const auto status = pb::util::MessageToJsonString(message, &text, options);
  if (status.ok()) return text;
  return absl::InternalError(Reason(status));
}

}  // namespace pipeloom::formats

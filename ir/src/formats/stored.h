// What the protobuf forms of a schedule and a plan share. Not a public
// interface: it includes protobuf.

#ifndef PIPELOOM_IR_SRC_FORMATS_STORED_H_
#define PIPELOOM_IR_SRC_FORMATS_STORED_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "pipeloom.pb.h"
#include "pipeloom/ir/diagnostic.h"
#include "support/text.h"

namespace pipeloom::formats {

// A kind of file, and the latest version of it that this release reads.
struct StoredFormat {
  std::string_view name;
  int latest_version;
};

// Each checks that the file's header names `format` and a version that this
// release reads, and that it has no unknown field. Returns the fault, if any.
std::optional<Diagnostic> DecodeBinary(std::string_view bytes,
                                       StoredFormat format,
                                       google::protobuf::Message& message);
std::optional<Diagnostic> DecodeJson(const std::string& text,
                                     StoredFormat format,
                                     google::protobuf::Message& message);

// Reads the header alone. Returns why it cannot, if so.
std::optional<std::string> DecodeJsonHeader(const std::string& text,
                                            stored::Header& header);

absl::StatusOr<std::string> EncodeBinary(
    const google::protobuf::Message& message);
absl::StatusOr<std::string> EncodeJson(
    const google::protobuf::Message& message);

// Copies the fields that a schedule and a plan both have, as version 1.
template <typename Value, typename Stored>
void StoreLayout(const Value& value, StoredFormat format, Stored& stored) {
  stored.set_format(std::string(format.name));
  stored.set_version(1);
  stored.set_name(Printable(value.name));
  stored.set_num_microbatches(value.num_microbatches);
  for (int rank : value.placement) stored.add_placement(rank);
  for (const Skip& skip : value.skips) {
    auto& added = *stored.add_skips();
    added.set_source(skip.source);
    added.set_destination(skip.destination);
  }
}

template <typename Stored, typename Value>
void LoadLayout(const Stored& stored, Value& value) {
  value.name = Printable(stored.name());
  value.num_microbatches = stored.num_microbatches();
  value.placement.assign(stored.placement().begin(), stored.placement().end());
  for (const auto& skip : stored.skips())
    value.skips.push_back({skip.source(), skip.destination()});
}

}  // namespace pipeloom::formats

#endif  // PIPELOOM_IR_SRC_FORMATS_STORED_H_

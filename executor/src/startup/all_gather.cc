#include "executor/src/startup/all_gather.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

constexpr int64_t kMostBytes = 128 << 20;

absl::StatusOr<at::Tensor> Sum(const at::Tensor& words, Transport& transport,
                               Streams& streams) {
  const at::Tensor on_device = words.to(transport.device());
  PIPELOOM_RETURN_IF_ERROR(
      streams.AllReduceNow(transport, on_device, AllRanks(transport)));
  return on_device.cpu();
}

}  // namespace

// Sums the lengths first, and then the bytes, each rank's in its own stretch of
// zeros.
absl::StatusOr<std::vector<std::string>> AllGather(const std::string& bytes,
                                                   Transport& transport,
                                                   Streams& streams) {
  if (std::ssize(bytes) > kMostBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot gather ", bytes.size(),
                     " bytes; one rank may give ", kMostBytes));
  }
  at::Tensor lengths = at::zeros({transport.size()}, at::kLong);
  lengths[transport.rank()] = std::ssize(bytes);
  PIPELOOM_ASSIGN_OR_RETURN(lengths, Sum(lengths, transport, streams));
  const absl::Span<const int64_t> length(lengths.const_data_ptr<int64_t>(),
                                         transport.size());
  if (length[transport.rank()] != std::ssize(bytes) ||
      std::ranges::any_of(
          length, [](int64_t each) { return each < 0 || each > kMostBytes; })) {
    return absl::DataLossError(
        "a peer sent something else; does every rank make the same calls?");
  }
  // In words.
  std::vector<int64_t> offsets = {0};
  for (const int64_t each : length)
    offsets.push_back(offsets.back() + each / 8 + 1);
  at::Tensor words = at::zeros({offsets.back()}, at::kLong);
  const auto stretch = [&](int rank) {
    return reinterpret_cast<char*>(words.mutable_data_ptr<int64_t>() +
                                   offsets[rank]);
  };
  std::ranges::copy(bytes, stretch(transport.rank()));
  PIPELOOM_ASSIGN_OR_RETURN(words, Sum(words, transport, streams));
  std::vector<std::string> all(transport.size());
  for (int rank = 0; rank < transport.size(); ++rank)
    all[rank].assign(stretch(rank), length[rank]);
  return all;
}

}  // namespace pipeloom::internal

#include "executor/src/offload/host_pool.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <iterator>

#include "executor/src/run/pinned.h"

namespace pipeloom::internal {
namespace {

// Copies are fastest from aligned addresses.
int64_t Aligned(int64_t bytes) { return (bytes + 255) / 256 * 256; }

}  // namespace

std::vector<HostPool::Piece> HostPool::Take(int64_t bytes) {
  std::vector<Piece> pieces;
  while (bytes > 0) {
    if (free_.empty()) {
      // libtorch would round any other size of pinned memory up to the next.
      const auto size =
          static_cast<int64_t>(std::bit_floor<uint64_t>(Aligned(bytes)));
      blocks_.push_back(pins_ ? EmptyPinned(size, at::kByte)
                              : at::empty({size}, at::kByte));
      free_[{std::ssize(blocks_) - 1, 0}] = size;
    }
    const auto [place, size] = *free_.begin();
    free_.erase(free_.begin());
    pieces.push_back({place.first, place.second, std::min(size, bytes)});
    if (const int64_t used = Aligned(bytes); used < size)
      free_[{place.first, place.second + used}] = size - used;
    bytes -= size;
  }
  return pieces;
}

void HostPool::Return(const std::vector<Piece>& pieces) {
  const auto join_with_next = [&](auto stretch) {
    const auto [block, offset] = stretch->first;
    const auto next = free_.extract({block, offset + stretch->second});
    if (!next.empty()) stretch->second += next.mapped();
  };
  for (const Piece& piece : pieces) {
    const auto stretch =
        free_.emplace(std::pair(piece.block, piece.offset), Aligned(piece.size))
            .first;
    join_with_next(stretch);
    if (stretch != free_.begin()) join_with_next(std::prev(stretch));
  }
}

}  // namespace pipeloom::internal

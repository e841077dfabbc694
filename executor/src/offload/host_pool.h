// The host's memory for offloaded activations. It is pinned once and then
// reused, and grows only by what is lacking.

#ifndef PIPELOOM_EXECUTOR_SRC_OFFLOAD_HOST_POOL_H_
#define PIPELOOM_EXECUTOR_SRC_OFFLOAD_HOST_POOL_H_

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

// All copies are on one stream, so a piece may be handed out again as soon as
// the copy that reads it has been issued.
class HostPool {
 public:
  struct Piece {
    int block;
    int64_t offset;
    int64_t size;
  };

  explicit HostPool(bool pins) : pins_(pins) {}

  // Pieces of `bytes` in all. Throws if the host has no more.
  std::vector<Piece> Take(int64_t bytes);
  void Return(const std::vector<Piece>& pieces);
  at::Tensor BytesOf(const Piece& piece) const {
    return blocks_[piece.block].narrow(0, piece.offset, piece.size);
  }

 private:
  const bool pins_;
  Tensors blocks_;
  // The size of each free stretch, by its block and offset.
  std::map<std::pair<int, int64_t>, int64_t> free_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_OFFLOAD_HOST_POOL_H_

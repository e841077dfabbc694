// The simulated accelerator's memory, and its race detector. All of it is
// under the mutex of runtime.h.

#ifndef PIPELOOM_SIM_SRC_DEVICE_MEMORY_H_
#define PIPELOOM_SIM_SRC_DEVICE_MEMORY_H_

#include <cstddef>
#include <memory>
#include <vector>

#include "sim/src/device/runtime.h"

namespace pipeloom::sim::internal {

// kEarlierOwner stands for whatever a stream may have done with a block before
// it was allocated, since any memory may come from the cache.
enum class Use { kRead, kWrite, kEarlierOwner };

// One allocation. Its history outlives the tensor, to judge the next owner.
struct Block {
  struct Access {
    size_t begin = 0;
    size_t end = 0;
    Use use = Use::kRead;
    std::shared_ptr<Op> op;
    // Whether a task makes it, later, and not the host at once.
    bool deferred = false;
  };

  explicit Block(size_t size);
  ~Block();
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  std::byte* const data;
  const size_t size;
  Actor owner;
  int64_t generation = 0;
  std::vector<Access> history;
  // Streams that were named to recordStream.
  std::vector<int> recorded;
};

// Some bytes of a block, which it keeps in existence.
struct Range {
  std::shared_ptr<Block> block;
  size_t begin = 0;
  size_t size = 0;

  std::byte* data() const { return block->data + begin; }
};

// Returns poisoned memory that belongs to `stream`: the block of that size that
// it freed last, if there is one, as a caching allocator would.
Block* Allocate(Actor stream, size_t size);
// Reports a race if another stream may still be using the block.
void Free(Block* block);

// The range has no block unless all of it lies in one live allocation.
Range Find(const void* pointer, size_t size);

// Fills `range` with NaNs, unless a task has yet to use its block.
void Poison(const Range& range);

// Declares that `op` uses `range`, and reports what it races with. Returns the
// pending tasks that come before it and conflict, which must run first.
std::vector<std::shared_ptr<Op>> Declare(const std::shared_ptr<Op>& op,
                                         const Range& range, Use use);

// A free is a race unless the block's stream has already waited for its other
// users. After this, `stream` need only have waited by the time that it gets
// the block again, which is all that CUDA asks and all that FSDP2 does.
void JudgeFreesAtReuse(Actor stream);

}  // namespace pipeloom::sim::internal

#endif  // PIPELOOM_SIM_SRC_DEVICE_MEMORY_H_

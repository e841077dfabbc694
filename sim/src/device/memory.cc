#include "sim/src/device/memory.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <new>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"

namespace pipeloom::sim::internal {
namespace {

constexpr std::align_val_t kAlignment{64};
// Sizes are rounded up to a multiple of this, as on CUDA.
constexpr size_t kGranule = 512;
// A NaN in every floating-point type.
constexpr int kPoison = 0xFF;

std::map<const std::byte*, std::shared_ptr<Block>>& LiveBlocks() {
  static auto* const blocks =
      new std::map<const std::byte*, std::shared_ptr<Block>>;
  return *blocks;
}

std::string Describe(const Op& op, Use use) {
  if (use == Use::kEarlierOwner) {
    return absl::StrCat("the work that ", ToString(op.actor),
                        " was given before it allocated that memory");
  }
  return absl::StrCat(use == Use::kRead ? "the read by " : "the write by ",
                      op.what, " on ", ToString(op.actor));
}

// Forgets the accesses that can race with nothing any more.
void Prune(Block& block) {
  const int64_t generation = Devices()[block.owner.device].generation;
  std::erase_if(block.history, [&](const Block::Access& access) {
    return access.op->generation != generation || access.op->cancelled;
  });
}

// Reports the accesses that the owner's next use of the block could overtake.
void JudgeFree(Block& block) {
  Device& device = Devices()[block.owner.device];
  Prune(block);
  Clock known = device.stream(block.owner.stream).clock;
  known.Join(HostKnowledge(device));
  for (const Block::Access& access : block.history) {
    if (access.op->KnownTo(known) ||
        std::ranges::count(block.recorded, access.op->actor.stream) > 0) {
      continue;
    }
    Shared::Note(
        device.shared->report.races,
        absl::StrCat("memory was freed for reuse on ", ToString(block.owner),
                     ", which has not waited for ",
                     Describe(*access.op, access.use)));
  }
}

}  // namespace

void JudgeFreesAtReuse(Actor stream) {
  Devices()[stream.device].stream(stream.stream).judged_at_reuse = true;
}

Block::Block(size_t size)
    : data(static_cast<std::byte*>(::operator new(size, kAlignment))),
      size(size) {}

Block::~Block() { ::operator delete(data, kAlignment); }

Block* Allocate(Actor stream, size_t size) {
  const size_t wanted = size;
  size = (size + kGranule - 1) / kGranule * kGranule;
  Device& device = Devices()[stream.device];
  auto& free = device.pool[{stream.stream, size}];
  if (free.empty()) free.push_back(std::make_shared<Block>(size));
  const std::shared_ptr<Block> block = std::move(free.back());
  free.pop_back();
  block->owner = stream;
  block->generation = device.generation;
  if (device.stream(stream.stream).judged_at_reuse) JudgeFree(*block);
  Poison({block, 0, size});
  // The old accesses have been judged. Only those still to happen matter.
  std::erase_if(block->history, [](const Block::Access& access) {
    return !access.deferred || !access.op->pending();
  });
  // Unless the stream is known to be idle, another must wait for an event that
  // is recorded after this point.
  const Stream& state = device.stream(stream.stream);
  if (state.last && !state.last->KnownTo(HostKnowledge(device))) {
    block->history.push_back({0, wanted, Use::kEarlierOwner,
                              state.reserved
                                  ? state.last
                                  : Issue(stream, {.what = "an allocation"})});
  }
  LiveBlocks()[block->data] = block;
  device.allocated_bytes += static_cast<int64_t>(size);
  device.peak_bytes = std::max(device.peak_bytes, device.allocated_bytes);
  return block.get();
}

void Free(Block* block) {
  std::shared_ptr<Block> kept =
      std::move(LiveBlocks().extract(block->data).mapped());
  Device& device = Devices()[block->owner.device];
  if (!device.stream(block->owner.stream).judged_at_reuse) JudgeFree(*block);
  if (block->generation != device.generation) return;
  device.allocated_bytes -= static_cast<int64_t>(block->size);
  // After recordStream a block is reused only when that is safe; never is.
  if (!block->recorded.empty()) {
    ++device.shared->report.recorded_frees;
    return;
  }
  device.pool[{block->owner.stream, block->size}].push_back(std::move(kept));
}

Range Find(const void* pointer, size_t size) {
  const auto* data = static_cast<const std::byte*>(pointer);
  auto after = LiveBlocks().upper_bound(data);
  if (after == LiveBlocks().begin()) return {};
  const std::shared_ptr<Block>& block = std::prev(after)->second;
  const size_t begin = reinterpret_cast<uintptr_t>(data) -
                       reinterpret_cast<uintptr_t>(block->data);
  if (begin >= block->size || size > block->size - begin) return {};
  return {block, begin, size};
}

void Poison(const Range& range) {
  for (const Block::Access& access : range.block->history) {
    if (access.deferred && access.op->pending()) return;
  }
  std::memset(range.data(), kPoison, range.size);
}

std::vector<std::shared_ptr<Op>> Declare(const std::shared_ptr<Op>& op,
                                         const Range& range, Use use) {
  Block& block = *range.block;
  Prune(block);
  const size_t end = range.begin + range.size;
  std::vector<std::shared_ptr<Op>> first;
  for (const Block::Access& access : block.history) {
    if (access.op == op || access.end <= range.begin || end <= access.begin ||
        (use == Use::kRead && access.use == Use::kRead)) {
      continue;
    }
    if (!access.op->KnownTo(op->clock)) {
      Shared::Note(Devices()[op->actor.device].shared->report.races,
                   absl::StrCat(Describe(*op, use), " does not wait for ",
                                Describe(*access.op, access.use)));
    } else if (access.deferred && access.op->pending()) {
      first.push_back(access.op);
    }
  }
  // Whatever would race with an access that this one follows and covers races
  // with this one too.
  std::erase_if(block.history, [&](const Block::Access& access) {
    return range.begin <= access.begin && access.end <= end &&
           (use == Use::kWrite || access.use == Use::kRead) &&
           access.op->KnownTo(op->clock) &&
           !(access.deferred && access.op->pending());
  });
  block.history.push_back({range.begin, end, use, op, op->task != nullptr});
  return first;
}

}  // namespace pipeloom::sim::internal

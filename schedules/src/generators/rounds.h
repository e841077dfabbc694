// The order in which looping schedules visit a rank's chunks.

#ifndef PIPELOOM_SCHEDULES_SRC_GENERATORS_ROUNDS_H_
#define PIPELOOM_SCHEDULES_SRC_GENERATORS_ROUNDS_H_

#include <algorithm>
#include <vector>

#include "pipeloom/schedules/registry.h"

namespace pipeloom::generators {

// Microbatches go in rounds, each of which visits every chunk before the next
// begins. A round of fewer than p would leave ranks waiting for it to come
// round, so when p does not divide m the remainder is spread over the rounds.
//
// With g they are Megatron's groups. A last one that it would refuse, of fewer
// than p, is filled up with microbatches that RowBuilder leaves out.
class Rounds {
 public:
  explicit Rounds(const ScheduleSize& size)
      : last_chunk_(size.stages_per_rank - 1) {
    const int rounds = std::max(1, size.microbatches / size.ranks);
    for (int round = 0; size.group == 0 && round < rounds; ++round) {
      const int length = (size.microbatches + rounds - 1 - round) / rounds;
      Add(length, length);
    }
    for (int left = size.microbatches; size.group > 0 && left > 0;
         left -= size.group) {
      Add(left < size.ranks ? size.group : std::min(left, size.group),
          size.group);
    }
  }

  // How many more forwards `rank` runs ahead than the last rank does: `each`
  // for every rank after it. Small groups come round too soon for that.
  static int Stagger(const ScheduleSize& size, int rank, int each) {
    const int after = size.ranks - 1 - rank;
    if (size.group == 0 || size.group >= size.ranks) return each * after;
    return std::min(after, 2 * size.group * after / (size.ranks - 1));
  }

  // How many forwards a rank runs in all.
  int count() const { return static_cast<int>(chunks_.size()); }
  // How many of them come before the last chunk in the round of the i-th. The
  // first round is the longest.
  int lead(int i = 0) const { return leads_[i]; }
  // The chunks of its i-th forward and of its i-th backward.
  int ForwardChunk(int i) const { return chunks_[i]; }
  int BackwardChunk(int i) const { return last_chunk_ - chunks_[i]; }

 private:
  void Add(int length, int usual_length) {
    for (int chunk = 0; chunk <= last_chunk_; ++chunk) {
      chunks_.insert(chunks_.end(), length, chunk);
      leads_.insert(leads_.end(), length, last_chunk_ * usual_length);
    }
  }

  int last_chunk_;
  std::vector<int> leads_;
  std::vector<int> chunks_;
};

}  // namespace pipeloom::generators

#endif  // PIPELOOM_SCHEDULES_SRC_GENERATORS_ROUNDS_H_

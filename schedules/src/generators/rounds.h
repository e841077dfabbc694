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
class Rounds {
 public:
  explicit Rounds(const ScheduleSize& size)
      : last_chunk_(size.stages_per_rank - 1) {
    const int rounds = std::max(1, size.microbatches / size.ranks);
    for (int round = 0; round < rounds; ++round) {
      const int length = (size.microbatches + rounds - 1 - round) / rounds;

      for (int chunk = 0; chunk <= last_chunk_; ++chunk) {
        chunks_.insert(chunks_.end(), length, chunk);
        leads_.insert(leads_.end(), length, last_chunk_ * length);
      }
    }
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
  int last_chunk_;
  std::vector<int> leads_;
  std::vector<int> chunks_;
};

}  // namespace pipeloom::generators

#endif  // PIPELOOM_SCHEDULES_SRC_GENERATORS_ROUNDS_H_

// The predicted times from which lowering takes its order.

#ifndef PIPELOOM_LOWERING_SRC_PASSES_TIMING_H_
#define PIPELOOM_LOWERING_SRC_PASSES_TIMING_H_

#include <cstddef>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/schedule.h"
#include "pipeloom/ir/simulator.h"

namespace pipeloom::internal {

// One value for every message of a schedule.
template <typename T>
class MessageTable {
 public:
  MessageTable(const Schedule& schedule, T initial)
      : graph_(schedule),
        microbatches_(schedule.num_microbatches),
        values_(graph_.num_edges() * microbatches_, initial) {}

  T& operator[](const Message& message) { return values_[Index(message)]; }
  const T& operator[](const Message& message) const {
    return values_[Index(message)];
  }

 private:
  size_t Index(const Message& message) const {
    return graph_.EdgeIndex(message.source, message.destination) *
               microbatches_ +
           message.microbatch;
  }

  StageGraph graph_;
  size_t microbatches_;
  std::vector<T> values_;
};

// All times are whole numbers, or 256ths in a pair, and all compute takes at
// least 1. So they are exact on every machine, and sorting by them respects
// every dependency.
struct Timing {
  Timeline timeline;
  // When each message's producer ends.
  MessageTable<double> ready;
  Costs costs;
};

// The times of valid `costs`, in proportion, as Timing needs them.
Costs InWholeNumbers(const Costs& costs, const Schedule& compute);

// `compute` holds no messages. Fails as Simulate() does.
absl::StatusOr<Timing> PredictTiming(const Schedule& compute,
                                     const Costs& costs);

// PlaceMessages(), for the schedule that `timing` was predicted for.
Schedule PlaceMessagesAt(const Schedule& compute, const Timing& timing);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_LOWERING_SRC_PASSES_TIMING_H_

// Why a schedule takes the time and the memory that it does.

#ifndef PIPELOOM_IR_ANALYSIS_H_
#define PIPELOOM_IR_ANALYSIS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/queues.h"
#include "pipeloom/ir/schedule.h"
#include "pipeloom/ir/simulator.h"

namespace pipeloom {

// What decided when a compute action could start.
struct Cause {
  enum class Kind : uint8_t {
    kRank,         // `after` is the compute before it on its rank, if any
    kInput,        // `after` made an input that came late
    kHeldToEnd,    // the order of messages held an input until `after` ended
    kHeldToStart,  // or until `after` started
    kCopy,         // its RELOAD, `input`, ended a run of copies after `after`
  };
  Kind kind = Kind::kRank;
  ActionRef after;
  // Of the compute on other ranks that it needs, that whose result came last.
  ActionRef input;
  // How long that result travelled.
  double delay = 0;
};

// One for each action of Schedule::rows. Only those of compute mean anything.
using Causes = std::vector<std::vector<Cause>>;

struct PathStep {
  ActionRef at;
  Cause::Kind via = Cause::Kind::kRank;
  // The time in transit since the end of the step before.
  double delay = 0;
};

// Idle time between two of a rank's actions.
struct Gap {
  Interval time;
  // The action that ends it, and why that is late.
  ActionRef next;
  Cause cause;
  // Otherwise it waits for a gradient.
  bool awaits_activation = false;
  // If, on the way to the awaited input, an action had all that it needs but
  // its rank did something else first: those two.
  ActionRef ready;
  ActionRef ahead;
};

// What a stage keeps of one microbatch.
struct Activation {
  int stage = 0;
  int microbatch = 0;
  double memory = 0;
  // Its I has run.
  bool awaits_weight = false;
};

struct RankAnalysis {
  // These add up to the step.
  double busy = 0;
  double warm_up = 0;      // before its first action
  double activations = 0;  // until another rank's forward ends
  double gradients = 0;    // until another rank's backward ends
  double held = 0;         // until the order of messages lets a result leave
  double transfers = 0;    // until it arrives
  double copies = 0;       // until its activations are back from the host
  double drain = 0;        // after its last action

  // The first action at which its memory peaks, unless it holds none or its
  // optimiser holds more.
  ActionRef peak;
  // By stage and microbatch.
  std::vector<Activation> alive;
};

struct Analysis {
  Timeline timeline;
  Causes causes;
  // Compute, first to last. The delays and durations add up to the step,
  // with the optimiser's.
  std::vector<PathStep> critical_path;
  std::vector<RankAnalysis> ranks;
};

// Takes linear time, and fails as Simulate() does.
absl::StatusOr<Analysis> Analyze(const Schedule& schedule,
                                 const Costs& costs = {},
                                 Queues queues = Queues::kRank);

// The `count` longest gaps of `ranks`, longest first.
std::vector<Gap> LongestGaps(const Schedule& schedule, const Analysis& analysis,
                             const std::vector<int>& ranks, int count);

// The causes in times from elsewhere, such as a real run's, of any schedule.
// An action that ends at -1 did not run.
Causes FindCauses(const Schedule& schedule,
                  const std::vector<std::vector<Interval>>& times,
                  const Costs& costs);
// The compute that ends last, where the critical path ends.
ActionRef LastToEnd(const Schedule& schedule,
                    const std::vector<std::vector<Interval>>& times);

// "0B3 waits for the gradient from 1B3 on rank 1, which stands behind 1F5".
std::string Describe(const Gap& gap, const Schedule& schedule);
// "stage 0's microbatches 2-4; stage 7's microbatch 1, until its W".
std::string Describe(const std::vector<Activation>& alive);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_ANALYSIS_H_

// Searches for the fastest schedule under given costs and a memory limit, and
// proves how far from the best it can be. docs/tuning.md describes the method.

#ifndef PIPELOOM_SCHEDULES_TUNE_H_
#define PIPELOOM_SCHEDULES_TUNE_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/layers.h"
#include "pipeloom/ir/schedule.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/schedules/objective.h"
#include "pipeloom/schedules/registry.h"

namespace pipeloom {

inline constexpr double kDefaultSeconds = 10;

struct TuneProgress {
  double seconds = 0;
  int64_t iterations = 0;
  double best = 0;
};

struct TuneOptions {
  Objective objective = Objective::kStep;
  // For each rank, with all counted that the costs give, in their unit.
  double max_memory = std::numeric_limits<double>::infinity();

  // The search ends at whichever budget runs out first, or after 10 seconds if
  // neither is set. An iteration is one pass over a schedule's actions. With
  // only `iterations`, the result depends on the seed, and not on the number of
  // threads or their speed.
  std::optional<double> seconds;
  std::optional<int64_t> iterations;
  uint64_t seed = 0;
  // Zero means one for each core.
  int threads = 0;

  // Whose schedules to start from and compare with. Null means the global one.
  const Registry* registry = nullptr;
  // Once this is true, the search returns its best so far.
  const std::atomic<bool>* interrupt = nullptr;
  // Called a few times a second, on the caller's thread.
  std::function<void(const TuneProgress&)> on_progress;

  // Also consider moving activations to the host, of which each rank may use
  // this much.
  bool offload = false;
  double max_host_memory = std::numeric_limits<double>::infinity();
};

struct TuneResult {
  enum class Stop {
    kBound,        // no order is better
    kConverged,    // far more effort than the size needs has gained nothing
    kBudget,       // the seconds or the iterations ran out
    kInterrupted,  // TuneOptions::interrupt
  };

  // A registered schedule, at the same size and costs. After TuneLayers(), on
  // UsualSplit(), once with no recomputation and once with all.
  struct Named {
    std::string name;
    double value = 0;
    double peak_memory = 0;
    bool fits = false;
    bool recomputes = false;
  };

  // Compute and any copies, verified, and no slower than any in `named` that
  // fits. With units it may be 0.5% slower than the fastest found, if it is
  // smaller.
  Schedule schedule;
  // Its objective, and the most that a rank holds.
  double value = 0;
  double peak_memory = 0;
  // After Tune(), no schedule on the placements tried does better. After
  // TuneLayers(), none does on any split or placement.
  double lower_bound = 0;
  // The costs of its stages.
  Costs costs;
  // Its layers. Empty after Tune().
  LayerSplit split;

  // Fastest first.
  std::vector<Named> named;
  Objective objective = Objective::kStep;
  Stop stop = Stop::kBudget;
  int64_t iterations = 0;
  // After TuneFrom(), where `named` holds only the start.
  bool has_start = false;
  // The split as Megatron takes it, if it could run it; see layout.h.
  std::optional<std::string> layout;
  // All that Simulate() predicts for the schedule.
  Figures figures;
};

// Chooses each rank's order, and which backwards to split. With several stages
// to a rank it tries the looping placement, the V, and any other that a
// registered schedule uses. A v of zero means 1.
//
// Returns ResourceExhausted, with the least memory that would do, if nothing
// fits, and InvalidArgument for a bad size, cost or option.
absl::StatusOr<TuneResult> Tune(ScheduleSize size, const Costs& costs,
                                const TuneOptions& options = {});

// Also chooses each stage's layers and whether it recomputes, and, if v is
// zero, up to four stages per rank. The peak memory includes the activations
// that a recomputing stage holds during its backward. Fails as Tune() does.
absl::StatusOr<TuneResult> TuneLayers(const ScheduleSize& size,
                                      const LayerCosts& layers,
                                      const TuneOptions& options = {});

// Improves the order of `start`, and keeps its placement. An infinite
// `max_memory` stands for the most that `start` holds. If `start` fits and is
// not beaten, the result is its own compute. A start that offloads turns
// `offload` on.
//
// Fails as Tune() does, and with FailedPrecondition if its compute is invalid.
absl::StatusOr<TuneResult> TuneFrom(const Schedule& start, const Costs& costs,
                                    TuneOptions options = {});

// Chooses the layers of each stage of `schedule`, and which recompute. Of the
// options it takes the limit, the seconds and the seed. If nothing that it
// finds fits, it returns the split that comes nearest.
absl::StatusOr<LayerSplit> TuneSplit(const Schedule& schedule,
                                     const LayerCosts& layers,
                                     const TuneOptions& options = {});

// No order of the stages of `schedule`, which must be valid, has a shorter step
// within `max_memory`. Nothing for a schedule that the tuner does not take.
std::optional<double> BoundOnStep(
    const Schedule& schedule, const Costs& costs,
    double max_memory = std::numeric_limits<double>::infinity());

}  // namespace pipeloom

#endif  // PIPELOOM_SCHEDULES_TUNE_H_

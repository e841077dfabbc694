// The best split of a model for an order that is given.

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/tune.h"
#include "schedules/src/tuner/partition.h"

namespace pipeloom {
namespace tuner {
namespace {

// The bounds that propose a split know nothing of the order, so this climbs on
// from there by the simulator's figures.
class SplitClimb {
 public:
  // With a `limit` of zero it heeds memory alone.
  SplitClimb(const Schedule& schedule, const LayerCosts& layers, double limit)
      : schedule_(schedule), layers_(layers), limit_(limit) {}

  // Keeps `split` if it is the best so far.
  absl::StatusOr<bool> Try(const LayerSplit& split) {
    PIPELOOM_ASSIGN_OR_RETURN(const Costs costs,
                              StageCosts({layers_, split}, schedule_));
    PIPELOOM_ASSIGN_OR_RETURN(const Timeline timeline,
                              Simulate(schedule_, costs));
    const std::pair score(std::max(timeline.most_memory(), limit_),
                          limit_ > 0 ? timeline.step : 0);
    if (score_ && score >= *score_) return false;
    score_ = score;
    best_ = split;
    return true;
  }

  // Tries the other way to run `stage`, and to hand one layer from it to each
  // other stage, past those between.
  absl::StatusOr<bool> Vary(int stage) {
    LayerSplit split = best_;
    split.stages[stage].recompute ^= layers_.knows_checkpoints();
    PIPELOOM_ASSIGN_OR_RETURN(bool improved, Try(split));
    for (int other = 0; other < best_.num_stages(); ++other) {
      split = best_;
      const LayerRange own = split.stages[stage];
      if (other == stage || own.end == own.begin + 1) continue;
      for (int i = std::min(stage, other); i < std::max(stage, other); ++i)
        split.stages[i + 1].begin = split.stages[i].end +=
            other < stage ? 1 : -1;
      PIPELOOM_ASSIGN_OR_RETURN(const bool better, Try(split));
      improved |= better;
    }
    return improved;
  }

  template <typename ShouldStop>
  absl::Status Climb(ShouldStop should_stop) {
    const int stages = schedule_.num_stages();
    for (int stage = 0, idle = 0; idle < stages && !should_stop(); ++stage) {
      PIPELOOM_ASSIGN_OR_RETURN(const bool improved, Vary(stage % stages));
      idle = improved ? 0 : idle + 1;
    }
    return absl::OkStatus();
  }

  bool fits() const { return score_ && score_->first <= limit_; }
  const LayerSplit& best() const { return best_; }

 private:
  const Schedule& schedule_;
  const LayerCosts& layers_;
  const double limit_;
  std::optional<std::pair<double, double>> score_;
  LayerSplit best_;
};

}  // namespace
}  // namespace tuner

absl::StatusOr<LayerSplit> TuneSplit(const Schedule& schedule,
                                     const LayerCosts& layers,
                                     const TuneOptions& options) {
  PIPELOOM_RETURN_IF_ERROR(StageCosts({layers}, schedule).status());
  const auto is_past =
      [start = std::chrono::steady_clock::now(),
       seconds = options.seconds.value_or(kDefaultSeconds)](double share) {
        return std::chrono::steady_clock::now() - start >
               std::chrono::duration<double>(share * seconds);
      };
  tuner::SplitClimb climb(schedule, layers, options.max_memory);
  LayerSplit usual = UsualSplit(layers, schedule.num_stages());
  PIPELOOM_RETURN_IF_ERROR(climb.Try(usual).status());
  for (LayerRange& range : usual.stages)
    range.recompute = layers.knows_checkpoints();
  const tuner::PartitionRequest request = {
      .placement = schedule.placement,
      .microbatches = schedule.num_microbatches,
      .max_memory = options.max_memory,
      .seed = options.seed,
      .should_stop = [&] { return is_past(0.5); }};
  for (const LayerSplit& split : {usual, tuner::FastestSplit(layers, request),
                                  tuner::SmallestSplit(layers, request)}) {
    if (!split.stages.empty())
      PIPELOOM_RETURN_IF_ERROR(climb.Try(split).status());
  }
  PIPELOOM_RETURN_IF_ERROR(climb.Climb([&] { return is_past(1); }));
  if (climb.fits()) return climb.best();
  // This depends on no time, so the least memory that it shows does fit.
  tuner::SplitClimb smallest(schedule, layers, 0);
  PIPELOOM_RETURN_IF_ERROR(smallest.Try(usual).status());
  PIPELOOM_RETURN_IF_ERROR(smallest.Climb([] { return false; }));
  return smallest.best();
}

}  // namespace pipeloom

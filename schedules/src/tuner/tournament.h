// What Tune() and TuneLayers() share: the problems that compete, the named
// schedules that they start from, and the result.

#ifndef PIPELOOM_SCHEDULES_SRC_TUNER_TOURNAMENT_H_
#define PIPELOOM_SCHEDULES_SRC_TUNER_TOURNAMENT_H_

#include <limits>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/schedules/tune.h"
#include "schedules/src/tuner/budget.h"
#include "schedules/src/tuner/search.h"

namespace pipeloom::tuner {

inline constexpr int kMostStagesPerRank = 64;

inline double ValueOf(const Figures& figures, Objective objective) {
  return objective == Objective::kStep ? figures.step : figures.span;
}

// Returns InvalidArgument for a size or an option that the tuner does not take.
absl::Status CheckRequest(const ScheduleSize& size, const TuneOptions& options);

// The V and the loop, or one of them where they are the same.
std::vector<std::vector<int>> UsualPlacements(const ScheduleSize& size);

// What an entrant's stages are made of.
struct Stages {
  Costs costs;
  LayerSplit split;
};

class Tournament {
 public:
  // `options` must outlive this.
  explicit Tournament(const TuneOptions& options) : budget_(options) {}

  Budget& budget() { return budget_; }
  const std::vector<Entrant>& entrants() const { return entrants_; }
  const Stages& stages(int entrant) const { return stages_[entrant]; }

  // Enters `stages` on the usual placements and on those of the registered
  // schedules, which also go into the result for comparison.
  void EnterBaseline(const ScheduleSize& size, const Stages& stages);
  // Enters them on one placement, with `order` as a start if it is not empty.
  // Neither call enters what cannot fit, nor the same stages twice.
  void Enter(const ScheduleSize& size, const Stages& stages,
             const std::vector<int>& placement, Order order = {});

  // Returns ResourceExhausted, with the least memory that would have let one
  // in, if there is no entrant.
  absl::Status CheckEntrants() const;

  // These need an entrant. The result's lower bound is left for the caller.
  void Play() { stop_ = Search(entrants_, budget_); }
  absl::StatusOr<TuneResult> Result() const;

 private:
  // Returns whether `order`, or the serial one if it is empty, fits.
  bool Offer(const ScheduleSize& size, const Stages& stages,
             const std::vector<int>& placement, Order order);

  Budget budget_;
  std::vector<Entrant> entrants_;
  std::vector<Stages> stages_;
  std::vector<TuneResult::Named> named_;
  double least_memory_ = std::numeric_limits<double>::infinity();
  TuneResult::Stop stop_ = TuneResult::Stop::kBudget;
};

}  // namespace pipeloom::tuner

#endif  // PIPELOOM_SCHEDULES_SRC_TUNER_TOURNAMENT_H_

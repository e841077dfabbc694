// What Tune() and TuneLayers() share: the problems that compete, the named
// schedules that they start from, and the result.

#ifndef PIPELOOM_SCHEDULES_SRC_TUNER_TOURNAMENT_H_
#define PIPELOOM_SCHEDULES_SRC_TUNER_TOURNAMENT_H_

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeloom/schedules/tune.h"
#include "schedules/src/tuner/budget.h"
#include "schedules/src/tuner/finalists.h"
#include "schedules/src/tuner/search.h"

namespace pipeloom::tuner {

inline constexpr int kMostStagesPerRank = 64;

// Returns InvalidArgument for a size or an option that the tuner does not take.
absl::Status CheckRequest(const ScheduleSize& size, const TuneOptions& options);

// Its v is that of the rank with most stages.
ScheduleSize SizeOf(const Schedule& schedule);

// Calls `visit` on each registered schedule of this size that the tuner can
// start from, and on its timeline, until it returns false.
using NamedVisitor = std::function<bool(const Schedule&, const Timeline&)>;
void ForEachNamed(const TuneOptions& options, const ScheduleSize& size,
                  const Costs& costs, const NamedVisitor& visit);

// The V and the loop, or one of them where they are the same.
std::vector<std::vector<int>> UsualPlacements(const ScheduleSize& size);

class Tournament {
 public:
  // `options` must outlive this.
  explicit Tournament(const TuneOptions& options)
      : budget_(options), finalists_(options) {}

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

  // Has a schedule compete as it is.
  void Admit(const Schedule& schedule, const Stages& stages,
             const Figures& figures);

  // Returns ResourceExhausted, with the least memory that would have let one
  // in, if nothing fits.
  absl::Status CheckEntrants() const;
  // The messages for which the ranks of `placement` keep room.
  int buffers(const std::vector<int>& placement) const;

  // Searches for as long as the budget's phase lasts.
  absl::Status Play();
  // Searches with all that is left. The result's lower bound is that of its
  // costs, on the placements that were entered.
  absl::StatusOr<TuneResult> Finish();

 private:
  Problem ProblemOf(const std::vector<int>& placement, int microbatches,
                    const Costs& costs, double max_memory) const;
  // Returns whether `order`, or the serial one if it is empty, fits.
  bool Offer(const ScheduleSize& size, const Stages& stages,
             const std::vector<int>& placement, Order order);
  // Has one microbatch at a time compete, with split backwards and whole ones.
  void AdmitSerial(const Problem& problem, const Stages& stages);
  // Makes finalists of the entrants that could win.
  absl::Status Collect();
  // Has the entrants on the placement of `schedule` keep room for its buffers.
  absl::Status MakeRoomFor(const Schedule& schedule);
  // Looks for an order of the winner's stages that is as fast in less memory.
  absl::Status Squeeze();

  Budget budget_;
  std::vector<Entrant> entrants_;
  std::vector<Stages> stages_;
  std::vector<TuneResult::Named> named_;
  Finalists finalists_;
  // Each placement on which something fits, with its buffers().
  std::map<std::vector<int>, int> buffers_;
  // The latest search's best order needed more buffers than it had room for.
  bool has_lost_its_best_ = false;
  // What needs the least memory, for a search in which nothing fits.
  std::optional<Figures> smallest_;
  TuneResult::Stop stop_ = TuneResult::Stop::kBudget;
};

}  // namespace pipeloom::tuner

#endif  // PIPELOOM_SCHEDULES_SRC_TUNER_TOURNAMENT_H_

#include "schedules/src/tuner/finalists.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::tuner {
namespace {

constexpr char kLeastPayload[] = "pipeloom/least-memory";

// Joins an I and the W after it into a B, which is cheaper to run, wherever the
// gradient would have waited that long for its consumer anyway, and the rank's
// peak does not rise.
absl::Status JoinBackwards(Schedule& schedule, const Costs& costs) {
  PIPELOOM_ASSIGN_OR_RETURN(const Timeline timeline, Simulate(schedule, costs));
  std::vector<std::vector<double>> input_starts(schedule.num_stages());
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    for (int i = 0; i < schedule.rows[rank].size(); ++i) {
      const Action& action = schedule.rows[rank][i];
      if (action.kind != ActionKind::kBackwardInput) continue;
      input_starts[action.stage].push_back(timeline.rows[rank][i].start);
    }
  }
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    std::vector<Action> row;
    // The rank's memory before the action, and before the one ahead of it.
    double level = timeline.parts[rank].resident(), earlier = level;
    for (int i = 0; i < schedule.rows[rank].size(); ++i) {
      const Action& action = schedule.rows[rank][i];
      const int stage = action.stage;
      const bool joins =
          action.kind == ActionKind::kBackwardWeight &&
          row.back() == Action::I(stage, action.microbatch) &&
          (stage == 0 || schedule.placement[stage - 1] == rank ||
           timeline.rows[rank][i].end +
                   costs.Delay({stage, stage - 1}, schedule.placement) <=
               input_starts[stage - 1][action.microbatch]);
      const double before_input = std::exchange(earlier, level);
      ApplyMemory(action, costs, level);
      if (joins && before_input + costs.transient_backward[stage] <=
                       timeline.peak_memory[rank]) {
        row.back().kind = ActionKind::kBackward;
      } else {
        row.push_back(action);
      }
    }
    schedule.rows[rank] = std::move(row);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Finalist> MakeFinalist(const Problem& problem,
                                      const Order& order,
                                      const Stages& stages) {
  Schedule schedule = ToSchedule(problem, order);
  PIPELOOM_RETURN_IF_ERROR(JoinBackwards(schedule, stages.costs));
  PIPELOOM_ASSIGN_OR_RETURN(Figures figures, Simulate(schedule, stages.costs));
  return Finalist{std::move(schedule), stages, std::move(figures)};
}

double Finalists::slowest_winner() const {
  double slowest = std::numeric_limits<double>::infinity();
  for (const Finalist& each : kept_) {
    slowest = std::min(slowest, Value(each.figures) *
                                    (each.figures.has_units ? 1 + kAsFast : 1));
  }
  return slowest;
}

void Finalists::Consider(const Schedule& schedule, const Stages& stages,
                         const Figures& figures) {
  const auto is_as_good = [&](const Finalist& other) {
    return Value(other.figures) <= Value(figures) * (1 + 1e-10) &&
           (!figures.has_units ||
            other.figures.most_memory() <= figures.most_memory());
  };
  if (!Fits(figures, options_.max_memory) ||
      Value(figures) > slowest_winner() ||
      std::ranges::any_of(kept_, is_as_good))
    return;
  kept_.push_back({schedule, stages, figures});
  std::erase_if(kept_, [&, slowest = slowest_winner()](const Finalist& each) {
    return Value(each.figures) > slowest;
  });
}

const Finalist& Finalists::winner() const {
  return *std::ranges::min_element(kept_, {}, [&](const Finalist& each) {
    return std::pair(each.figures.most_memory(), Value(each.figures));
  });
}

absl::Status Finalists::WhyNone(const Figures& figures) const {
  const double least = figures.most_memory();
  // With digits enough that the figure, given back as the limit, fits.
  const double digit = least < 1e4 ? 1 : least < 1e9 ? 1e4 : 1e7;
  const auto text = [&](double memory) {
    return figures.has_units ? MemoryText(memory, true)
                             : absl::StrFormat("%.14g", memory);
  };
  std::string message = absl::StrFormat(
      "no schedule fits in a memory of %s; the least that would do is %s",
      text(options_.max_memory),
      text(figures.has_units ? std::ceil(least / digit) * digit : least));
  const auto rank = std::ranges::max_element(figures.peak_memory) -
                    figures.peak_memory.begin();
  const MemoryParts& parts = figures.parts[rank];
  const bool is_resident =
      parts.resident() > options_.max_memory || 2 * parts.resident() > least;
  if (figures.has_units || parts.resident() > 0) {
    absl::StrAppendFormat(
        &message, ". Rank %d then holds, largest first: %s. %s", rank,
        Describe(parts, figures.has_units),
        is_resident
            ? "Use more ranks, or shard the weights and the optimiser"
            : "Use smaller microbatches, more ranks or tensor parallelism");
  }
  absl::Status status = absl::ResourceExhaustedError(message);
  status.SetPayload(kLeastPayload, absl::Cord(absl::StrFormat("%.17g", least)));
  return status;
}

double LeastMemory(const absl::Status& why_none) {
  return std::stod(std::string(why_none.GetPayload(kLeastPayload).value()));
}

}  // namespace pipeloom::tuner

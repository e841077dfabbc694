#include "viz/src/draw/picture.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "pipeloom/ir/action_index.h"
#include "pipeloom/ir/copies.h"
#include "pipeloom/ir/status_macros.h"
#include "support/strings.h"
#include "support/text.h"
#include "viz/src/draw/arrange.h"

namespace pipeloom::viz {
namespace {

constexpr int kShownFaults = 5;

// Whether every action has a stage to look its costs up by.
bool CanDraw(const Schedule& schedule) {
  bool known = schedule.num_ranks() > 0;
  for (const auto& row : schedule.rows) {
    for (const Action& action : row) {
      ForEachPart(action, [&](const Action& part) {
        known = known && part.stage >= 0 &&
                part.stage < schedule.num_stages() &&
                part.kind != ActionKind::kOverlap;
      });
    }
  }
  return known;
}

void AddFaults(Queues queues, Picture& picture) {
  const DiagnosticList errors =
      FindFaults(*picture.schedule, {queues, kShownFaults, /*advise=*/false})
          .errors;
  for (const Diagnostic& error : errors.kept()) {
    const std::string code = ToString(error.code) + ": ";
    picture.faults.push_back(Printable(
        (absl::StartsWith(error.message, code) ? "" : code) + error.message));
    if (picture.cycle.empty()) picture.cycle = error.cycle;
    picture.suspects.push_back(error.at);
    for (const Note& note : error.notes) picture.suspects.push_back(note.at);
    for (const ActionRef ref : error.cycle) picture.suspects.push_back(ref);
  }
  if (errors.omitted() > 0)
    picture.faults.push_back(absl::StrCat("and ", errors.omitted(), " more"));
  std::vector<ActionRef>& suspects = picture.suspects;
  std::erase_if(suspects, [](ActionRef ref) { return ref.index == kNone; });
  std::ranges::sort(suspects);
  suspects.erase(std::unique(suspects.begin(), suspects.end()), suspects.end());
}

std::vector<Link> FindLinks(const Schedule& schedule) {
  const std::optional<ActionIndex> indexed = TryIndex(schedule);
  if (!indexed) return {};
  const ActionIndex& index = *indexed;
  const auto place = [&](int node) {
    return node == kNone ? ActionRef{} : index.ref(node);
  };
  std::vector<Link> links;
  index.ForEachAction([&](const Action& action, ActionRef consumer, int) {
    index.stages().ForEachInput(action, [&](const Message& input) {
      const ActionRef producer = place(index.Producer(input));
      if (producer.rank == kNone || producer.rank == consumer.rank) return;
      links.push_back({input, producer, place(index.Send(input)),
                       place(index.Recv(input)), consumer});
    });
  });
  return links;
}

// Stands in for the simulator where that refuses.
Timeline Sketch(const Picture& picture) {
  std::vector<std::vector<double>> lengths;
  for (const auto& row : picture.schedule->rows) {
    lengths.emplace_back();
    for (const Action& action : row)
      lengths.back().push_back(picture.costs.Duration(action));
  }
  std::vector<Constraint> constraints;
  constraints.reserve(picture.links.size());
  for (const Link& link : picture.links) {
    constraints.push_back(
        {link.producer, link.consumer,
         lengths[link.producer.rank][link.producer.index] +
             picture.costs.Delay(link.message, picture.schedule->placement)});
  }
  const auto starts = Arrange(lengths, std::move(constraints));
  Timeline timeline;
  for (size_t rank = 0; rank < starts.size(); ++rank) {
    timeline.rows.emplace_back();
    for (size_t i = 0; i < starts[rank].size(); ++i) {
      const double end = starts[rank][i] + lengths[rank][i];
      timeline.rows.back().push_back({starts[rank][i], end});
      timeline.step = std::max(timeline.step, end);
    }
  }
  return timeline;
}

std::vector<MemorySample> TrackMemory(const Picture& picture, int rank) {
  std::vector<MemorySample> samples;
  const Costs& costs = picture.costs;
  const MemoryParts& parts = picture.timeline.parts[rank];
  const std::vector<Interval>& times = picture.timeline.rows[rank];
  MemoryWalk walk(picture.schedule->rows[rank], times, costs, parts.resident());
  double& level = walk.level;
  const auto add = [&](double time, double value) {
    // A dip that lasts no time is left out.
    if (!samples.empty() && samples.back().time == time &&
        samples.back().value <= value)
      samples.pop_back();
    samples.push_back({rank, time, value});
  };
  // A pass's own peak is drawn over all of its time.
  const auto apply = [&](const Action& action, const Interval& time) {
    const double before = level, top = ApplyMemory(action, costs, level);
    const bool rises = top > std::max(before, level);
    if (rises) add(time.start, top);
    add(action.kind == ActionKind::kForward && !rises ? time.start : time.end,
        level);
  };
  if (level > 0) add(0, level);
  for (int index = 0; index < picture.schedule->rows[rank].size(); ++index) {
    const Action& action = picture.action({rank, index});
    if (!IsCompute(action.kind)) continue;
    const double before = level;
    if (const double top = walk.Reach(index); top > before || level != before) {
      if (top > std::max(before, level)) add(times[index].start, top);
      add(times[index].start, level);
    }
    ForEachPart(action, [&](const Action& part) {
      const Interval time =
          TimeOfPart(action, part, picture.time({rank, index}), costs);
      if (part.kind != ActionKind::kBackward ||
          costs.transient_backward[part.stage] > 0) {
        return apply(part, time);
      }
      const double middle =
          std::max(time.start, time.end - costs.backward_weight[part.stage]);
      apply(Action::I(part.stage, part.microbatch), {time.start, middle});
      apply(Action::W(part.stage, part.microbatch), {middle, time.end});
    });
  }
  const Timeline& timeline = picture.timeline;
  if (parts.activations + parts.for_weight == 0 && parts.transient > 0 &&
      timeline.optimizer_step > 0)
    add(timeline.step - timeline.optimizer_step, timeline.peak_memory[rank]);
  return samples;
}

Interval FindWindow(const Picture& picture) {
  const Interval whole = {0, picture.timeline.step};
  if (picture.microbatches.all()) return whole;
  Interval window = {std::numeric_limits<double>::infinity(), 0};
  for (int rank = 0; rank < picture.schedule->num_ranks(); ++rank) {
    for (int index = 0; index < picture.schedule->rows[rank].size(); ++index) {
      const Action& action = picture.action({rank, index});
      if (!IsCompute(action.kind) || !picture.IsSelected(action)) continue;
      window.start = std::min(window.start, picture.time({rank, index}).start);
      window.end = std::max(window.end, picture.time({rank, index}).end);
    }
  }
  return window.start <= window.end ? window : whole;
}

}  // namespace

bool Picture::IsSuspect(ActionRef ref) const {
  return std::ranges::binary_search(suspects, ref);
}

bool Picture::IsSelected(const Action& action) const {
  bool selected = IsSharding(action.kind);
  ForEachPart(action, [&](const Action& part) {
    selected = selected || microbatches.Contains(part.microbatch);
  });
  return selected;
}

bool Picture::IsShown(ActionRef ref) const {
  return IsSelected(action(ref)) && (!is_cut || InWindow(time(ref)));
}

bool Picture::InWindow(const Interval& interval) const {
  if (interval.start == interval.end)
    return window.start <= interval.start && interval.start <= window.end;
  return window.start < interval.end && interval.start < window.end;
}

double Picture::IssueTime(ActionRef ref) const {
  if (IsCompute(action(ref).kind)) return time(ref).start;
  while (--ref.index >= 0) {
    if (IsCompute(action(ref).kind)) return time(ref).end;
  }
  return 0;
}

double Picture::TypicalDuration() const {
  std::vector<double> durations;
  for (const int rank : ranks) {
    for (const Action& action : schedule->rows[rank]) {
      ForEachPart(action, [&](const Action& part) {
        if (costs.Duration(part) > 0) durations.push_back(costs.Duration(part));
      });
    }
  }
  if (durations.empty()) return 1;
  const auto quartile = durations.begin() + (durations.size() - 1) / 4;
  std::ranges::nth_element(durations, quartile);
  return *quartile;
}

absl::StatusOr<Picture> MakePicture(const Schedule& schedule,
                                    const PictureOptions& options) {
  if (!CanDraw(schedule))
    return absl::FailedPreconditionError(Verify(schedule).message());
  PIPELOOM_RETURN_IF_ERROR(CheckCosts(options.costs, schedule.num_stages()));
  PIPELOOM_ASSIGN_OR_RETURN(std::vector<int> ranks,
                            options.ranks.AmongRanks(schedule.num_ranks()));
  PIPELOOM_RETURN_IF_ERROR(options.microbatches.Check(
      schedule.num_microbatches, "microbatch", "microbatches"));
  Picture picture{.schedule = &schedule,
                  .costs = options.costs,
                  .links = FindLinks(schedule),
                  .ranks = std::move(ranks),
                  .microbatches = options.microbatches};
  AddFaults(options.queues, picture);
  absl::StatusOr<Analysis> analysis =
      Analyze(schedule, options.costs, options.queues);
  picture.predicted = analysis.ok();
  if (analysis.ok()) {
    picture.costs = WithMessageOverhead(options.costs, schedule.placement,
                                        StageGraph(schedule));
  }
  picture.timeline =
      analysis.ok() ? std::move(analysis->timeline) : Sketch(picture);
  picture.causes = analysis.ok() ? std::move(analysis->causes)
                                 : FindCauses(schedule, picture.timeline.rows,
                                              options.costs);
  picture.memory.resize(schedule.num_ranks());
  for (const int rank : picture.ranks) {
    if (picture.predicted) picture.memory[rank] = TrackMemory(picture, rank);
  }
  picture.window = FindWindow(picture);
  if (const std::optional<Interval>& time = options.time) {
    if (time->start >= picture.timeline.step) {
      return absl::InvalidArgumentError(
          absl::StrCat("nothing runs from time ", Number(time->start),
                       ": the step ends at ", Number(picture.timeline.step)));
    }
    picture.window = {time->start, std::min(time->end, picture.timeline.step)};
    picture.is_cut = true;
  }
  return picture;
}

Interval TimeOfPart(const Action& action, const Action& part,
                    const Interval& whole, const Costs& costs) {
  if (action.kind != ActionKind::kOverlap) return whole;
  const double total = costs.Duration(action.forward_half()) +
                       costs.Duration(action.backward_half());
  const double share =
      total > 0 ? costs.Duration(action.forward_half()) / total : 0.5;
  const double middle = whole.start + share * (whole.end - whole.start);
  return part.kind == ActionKind::kForward ? Interval{whole.start, middle}
                                           : Interval{middle, whole.end};
}

int PeerOf(const Schedule& schedule, const Action& action) {
  const bool known = IsMessage(action.kind) && action.other_stage >= 0 &&
                     action.other_stage < schedule.num_stages();
  return known ? schedule.placement[action.other_stage] : kNone;
}

}  // namespace pipeloom::viz

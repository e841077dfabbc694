#include "pipeloom/viz/diff_plans.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/lowering/plan_checker.h"
#include "support/json.h"
#include "support/strings.h"
#include "support/subsequence.h"
#include "support/text.h"

namespace pipeloom {
namespace {

// A rank's steps in words that hold no number of an event, a slot, a queue or a
// collective. A slot is known by its message, and an event by the work that it
// follows.
class StepNamer {
 public:
  StepNamer(const Plan& plan, int rank, bool compute_only) : plan_(plan) {
    if (rank >= plan.num_ranks()) return;
    const std::vector<PlanStep>& steps = plan.ranks[rank].steps;
    for (const PlanStep& step : steps) {
      const int other = step.action.other_stage;
      if (step.kind != StepKind::kTransfer || step.queue == 0 || other < 0 ||
          other >= plan.num_stages())
        continue;
      queues_.try_emplace(
          step.queue,
          absl::StrCat("the queue ", IsSend(step.action.kind) ? "to" : "from",
                       " rank ", plan.placement[other]));
    }
    for (int index = 0; index < steps.size(); ++index) {
      if (compute_only && steps[index].kind != StepKind::kCompute) continue;
      names.push_back(Name(steps[index]));
      indices.push_back(index);
    }
  }

  std::vector<std::string> names;
  std::vector<int> indices;

 private:
  std::string Name(const PlanStep& step) {
    const std::string stream =
        step.queue == 0 ? ToString(step.stream) : queues_[step.queue];
    if (step.kind == StepKind::kRecord) {
      const std::string& last = last_[stream];
      events_[step.index] = absl::StrCat(
          stream, last.empty() ? " at its start" : " after ", last);
      return "record " + events_[step.index];
    }
    if (step.kind == StepKind::kWait) {
      return absl::StrCat(
          stream, " waits for ",
          events_.contains(step.index) ? events_[step.index] : "no record");
    }
    last_[stream] = Work(step);
    const StreamId usual = StreamOf(step.kind);
    return absl::StrCat(last_[stream],
                        stream == ToString(usual) ? "" : " on " + stream,
                        step.group_continues ? ", grouped with the next" : "");
  }

  std::string Work(const PlanStep& step) {
    std::string action = ToString(step.action);
    if (IsCollectivePart(step.kind)) {
      const bool known =
          step.index >= 0 && step.index < plan_.collectives.size();
      return absl::StrCat(
          step.kind == StepKind::kPrepare  ? "prepare "
          : step.kind == StepKind::kFinish ? "finish "
                                           : "all-reduce ",
          known ? absl::StrCat(
                      ToString(plan_.collectives[step.index]), " (ranks ",
                      absl::StrJoin(plan_.collectives[step.index].ranks, " "),
                      ")")
                : "no collective");
    }
    if (step.kind == StepKind::kCompute || IsCopy(step.action.kind))
      return ToString(step);
    if (step.kind == StepKind::kShapes) return "shapes of " + action;
    if (step.kind == StepKind::kHold || step.kind == StepKind::kAllocate) {
      slots_[step.index] = action;
      return (step.kind == StepKind::kHold ? "hold " : "allocate for ") +
             action;
    }
    const std::string& held = slots_[step.index];
    return absl::StrCat(
        step.kind == StepKind::kRelease ? "release " : "", action,
        held == action
            ? ""
            : " in the slot of " + (held.empty() ? "nothing" : held));
  }

  const Plan& plan_;
  std::map<int, std::string> queues_, events_, slots_;
  std::map<std::string, std::string> last_;
};

std::vector<std::string> CompareLayouts(const Plan& a, const Plan& b,
                                        bool compute_only) {
  std::vector<std::string> lines;
  const auto compare = [&](const char* what, const auto& was, const auto& now) {
    if (was != now) lines.push_back(absl::StrCat(what, ": ", was, " -> ", now));
  };
  const auto skips = [](const Plan& plan) {
    std::set<std::string> edges;
    for (const auto [from, to] : plan.skips)
      edges.insert(absl::StrCat("(", from, " feeds ", to, ")"));
    return edges.empty() ? "none" : absl::StrJoin(edges, " ");
  };
  const auto shapes = [&](const Plan& plan) -> std::string {
    return plan.sends_shapes && !compute_only ? "sent" : "not sent";
  };
  compare("ranks", a.num_ranks(), b.num_ranks());
  compare("microbatches", a.num_microbatches, b.num_microbatches);
  compare("placement", absl::StrJoin(a.placement, " "),
          absl::StrJoin(b.placement, " "));
  compare("skip connections", skips(a), skips(b));
  compare("shapes", shapes(a), shapes(b));
  return lines;
}

ChangeKind KindOf(const PlanDiff::Step& step) {
  return step.before == kNone  ? ChangeKind::kAdded
         : step.after == kNone ? ChangeKind::kRemoved
                               : ChangeKind::kMoved;
}

std::string PlanDiffAsText(const PlanDiff& diff,
                           const PrintDiffOptions& options) {
  std::string out;
  const auto line = [&](const std::string& text, const char* style = "") {
    absl::StrAppend(&out, Styled(Printable(text), style, options.color), "\n");
  };
  if (!diff.equal) {
    line("--- " + diff.before, "1");
    line("+++ " + diff.after, "1");
  }
  for (const std::string& text : diff.layout) line(text);
  for (int i = 0; i < diff.steps.size(); ++i) {
    const PlanDiff::Step& step = diff.steps[i];
    if (i == options.max_changes && i > 0) {
      line(absl::StrCat("and ", diff.steps.size() - i,
                        " more; --max-changes 0 lists them all"));
      break;
    }
    if (i == 0 || step.rank != diff.steps[i - 1].rank)
      line(absl::StrCat("rank ", step.rank), "1");
    const ChangeKind kind = KindOf(step);
    line(absl::StrFormat("  %-8s step %s: %s", ToString(kind),
                         kind == ChangeKind::kMoved
                             ? absl::StrCat(step.before, " to ", step.after)
                             : absl::StrCat(std::max(step.before, step.after)),
                         step.text),
         kind == ChangeKind::kAdded     ? "32"
         : kind == ChangeKind::kRemoved ? "31"
                                        : "33");
  }
  line(diff.equal ? "the plans are equal" : "");
  if (!diff.equal)
    line(Count(diff.steps.size(), "step differs", "steps differ"));
  for (const std::string& text : diff.faults) line(text);
  return out;
}

std::string PlanDiffAsJson(const PlanDiff& diff) {
  nlohmann::json changes = nlohmann::json::array();
  for (const PlanDiff::Step& step : diff.steps) {
    nlohmann::json change = {{"kind", ToString(KindOf(step))},
                             {"step", step.text}};
    if (step.before != kNone) change["before"] = {step.rank, step.before};
    if (step.after != kNone) change["after"] = {step.rank, step.after};
    changes.push_back(std::move(change));
  }
  return DumpJson({{"equal", diff.equal},
                   {"before", {{"source", diff.before}}},
                   {"after", {{"source", diff.after}}},
                   {"layout", diff.layout},
                   {"faults", diff.faults},
                   {"changes", std::move(changes)}});
}

}  // namespace

absl::StatusOr<PlanDiff> DiffPlans(const Plan& before, const Plan& after,
                                   const DiffOptions& options) {
  const int num_ranks = std::max(before.num_ranks(), after.num_ranks());
  PIPELOOM_RETURN_IF_ERROR(options.ranks.Check(num_ranks));
  PlanDiff diff{.before = before.name,
                .after = after.name,
                .layout = CompareLayouts(before, after, options.no_comms)};
  diff.equal = diff.layout.empty();
  for (int rank = 0; rank < num_ranks; ++rank) {
    const StepNamer was(before, rank, options.no_comms);
    const StepNamer now(after, rank, options.no_comms);
    for (const auto [from, to] : CompareLines(was.names, now.names)) {
      diff.equal = false;
      if (!options.ranks.Contains(rank)) break;
      diff.steps.push_back({rank, from < 0 ? kNone : was.indices[from],
                            to < 0 ? kNone : now.indices[to],
                            to < 0 ? was.names[from] : now.names[to]});
    }
  }
  for (const Plan* plan : {&before, &after}) {
    const absl::Status checked = CheckPlan(*plan);
    if (checked.ok()) continue;
    diff.faults.push_back(
        absl::StrCat(plan == &before ? "the first" : "the second",
                     " is invalid: ", checked.message()));
  }
  return diff;
}

absl::StatusOr<std::string> PrintDiff(const PlanDiff& diff,
                                      const PrintDiffOptions& options) {
  if (options.format == OutputFormat::kText)
    return PlanDiffAsText(diff, options);
  if (options.format == OutputFormat::kJson) return PlanDiffAsJson(diff);
  return absl::InvalidArgumentError(
      absl::StrCat("a diff of plans cannot be written as ",
                   ToString(options.format), "; use text or json"));
}

}  // namespace pipeloom

// PrintDiff() of diff.h.

#include <algorithm>
#include <array>
#include <cstdint>
#include <iterator>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "ir/src/formats/figures_json.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/viz/diff.h"
#include "support/json.h"
#include "support/strings.h"
#include "support/text.h"
#include "viz/src/draw/html.h"
#include "viz/src/draw/picture.h"
#include "viz/src/draw/strings.h"
#include "viz/src/stage_share.h"

namespace pipeloom {
namespace {

using DiffSide = ScheduleDiff::Side;

constexpr int kNumKinds = static_cast<int>(ChangeKind::kRemoved) + 1;

std::array<int64_t, kNumKinds> CountByKind(const ScheduleDiff& diff) {
  std::array<int64_t, kNumKinds> counts = {};
  for (const Change& change : diff.changes)
    ++counts[static_cast<int>(change.kind)];
  return counts;
}

size_t Listed(size_t count, int limit) {
  return limit > 0 ? std::min<size_t>(count, limit) : count;
}

// With its cost, if it has one.
std::string Describe(const ScheduleDiff& diff, const Change& change) {
  const std::string cost = ToString(change.cost);
  return absl::StrCat(
      Describe(change, diff.before.schedule, diff.after.schedule),
      cost.empty() ? "" : ": ", cost);
}

// What the changes without a cost beside them are.
std::string DescribeUncosted(const ScheduleDiff& diff) {
  std::array<int64_t, 3> counts = {};
  for (const Change& change : diff.changes)
    counts[static_cast<int>(change.cost.state)] +=
        ToString(change.cost).empty();
  if (counts[0] == diff.changes.size()) return "";
  constexpr const char* kMeanings[] = {" not tried", " cannot be undone alone",
                                       " at no cost alone"};
  std::vector<std::string> parts;
  for (int state = 2; state >= 0; --state) {
    if (counts[state] > 0)
      parts.push_back(absl::StrCat(counts[state], kMeanings[state]));
  }
  return parts.empty() ? ""
                       : absl::StrCat(" (", absl::StrJoin(parts, ", "), ")");
}

std::string DescribeSkips(const Schedule& schedule) {
  if (schedule.skips.empty()) return "none";
  return absl::StrJoin(schedule.skips, " ", [](std::string* out, Skip skip) {
    absl::StrAppend(out, "(", skip.source, " feeds ", skip.destination, ")");
  });
}

// What changed besides the rows.
std::vector<std::string> DescribeLayout(const ScheduleDiff& diff, int limit) {
  const Schedule& a = diff.before.schedule;
  const Schedule& b = diff.after.schedule;
  std::vector<std::string> lines;
  const auto compare = [&](const char* what, const auto& was, const auto& now) {
    if (was != now) lines.push_back(absl::StrCat(what, ": ", was, " -> ", now));
  };
  compare("ranks", a.num_ranks(), b.num_ranks());
  compare("stages", a.num_stages(), b.num_stages());
  compare("microbatches", a.num_microbatches, b.num_microbatches);
  compare("skip connections", DescribeSkips(a), DescribeSkips(b));
  const size_t listed = Listed(diff.relocated_stages.size(), limit);
  for (size_t i = 0; i < listed; ++i) {
    const int stage = diff.relocated_stages[i];
    lines.push_back(absl::StrCat("placement of stage ", stage, ": rank ",
                                 a.placement[stage], " -> rank ",
                                 b.placement[stage]));
  }
  if (const size_t rest = diff.relocated_stages.size() - listed; rest > 0)
    lines.push_back(absl::StrCat("and the placement of ", rest, " more"));
  return lines;
}

// The count of each kind of change, the figures, and either side's faults.
std::vector<std::string> DescribeOutcome(const ScheduleDiff& diff) {
  std::vector<std::string> lines;
  std::vector<std::string> counts;
  const auto by_kind = CountByKind(diff);
  for (int kind = 0; kind < kNumKinds; ++kind) {
    if (by_kind[kind] == 0) continue;
    counts.push_back(absl::StrCat(by_kind[kind], " ",
                                  ToString(static_cast<ChangeKind>(kind))));
  }
  if (!counts.empty())
    lines.push_back(absl::StrJoin(counts, ", ") + DescribeUncosted(diff));
  if (diff.on_other_ranks > 0)
    lines.push_back(Count(diff.on_other_ranks, "change is", "changes are") +
                    " on other ranks");
  if (diff.equal) lines.emplace_back("the schedules are equal");
  if (!diff.equal && diff.before.figures && diff.after.figures) {
    const Figures& a = *diff.before.figures;
    const Figures& b = *diff.after.figures;
    const std::string was = Percent(a.bubble), now = Percent(b.bubble);
    lines.push_back("step         " + StepTrend(a, b));
    lines.push_back("span         " + Trend(a.span, b.span));
    lines.push_back("bubble       " + was +
                    (was == now ? " (same)" : " -> " + now));
    lines.push_back("peak memory  " + MemoryTrend(a, b));
  }
  const bool both_dropped =
      diff.before.messages_dropped && diff.after.messages_dropped;
  if (both_dropped) lines.emplace_back("the messages were left out");
  for (const DiffSide* side : {&diff.before, &diff.after}) {
    const char* which = side == &diff.before ? "the first" : "the second";
    if (side->figures && side->figures->stage_share != 1)
      lines.push_back(viz::DescribeShare(which, *side->figures));
    if (side->messages_dropped && !both_dropped) {
      lines.push_back(absl::StrCat(
          "only ", which,
          " holds messages, so they were left out; --comms compares them"));
    }
    if (side->verdict.ok()) continue;
    const std::string message(side->verdict.message());
    lines.push_back(absl::StrCat(
        which,
        " is invalid: ", Printable(message.substr(0, message.find('\n')))));
  }
  return lines;
}

const char* StyleOf(ChangeKind kind) {
  switch (kind) {
    case ChangeKind::kAdded:
      return "32";
    case ChangeKind::kRemoved:
      return "31";
    case ChangeKind::kMoved:
      return "33";
    default:
      return "36";
  }
}

std::string ToText(const ScheduleDiff& diff, const PrintDiffOptions& options) {
  std::string out;
  const auto line = [&](const std::string& text, const char* style = "") {
    absl::StrAppend(&out, Styled(text, style, options.color), "\n");
  };
  if (!diff.equal) {
    line("--- " + Printable(diff.before.schedule.name), "1");
    line("+++ " + Printable(diff.after.schedule.name), "1");
  }
  for (const std::string& text : DescribeLayout(diff, options.max_changes))
    line(text);
  const size_t listed = Listed(diff.changes.size(), options.max_changes);
  for (size_t i = 0; i < listed; ++i) {
    const Change& change = diff.changes[i];
    if (i == 0 || change.place().rank != diff.changes[i - 1].place().rank)
      line(absl::StrCat("rank ", change.place().rank), "1");
    line(absl::StrFormat("  %-8s %s", ToString(change.kind),
                         Describe(diff, change)),
         StyleOf(change.kind));
  }
  if (listed < diff.changes.size()) {
    line(absl::StrCat("and ", diff.changes.size() - listed,
                      " more; --max-changes 0 lists them all"));
  }
  if (!diff.equal) line("");
  for (const std::string& text : DescribeOutcome(diff)) line(text);
  return out;
}

nlohmann::json ToJson(const DiffSide& side) {
  const Schedule& schedule = side.schedule;
  nlohmann::json json = {{"source", schedule.name},
                         {"ranks", schedule.num_ranks()},
                         {"stages", schedule.num_stages()},
                         {"microbatches", schedule.num_microbatches},
                         {"skips", nlohmann::json::array()},
                         {"messages_dropped", side.messages_dropped},
                         {"valid", side.verdict.ok()}};
  for (const Skip& skip : schedule.skips)
    json["skips"].push_back({skip.source, skip.destination});
  if (side.figures) json.update(FiguresToJson(*side.figures));
  return json;
}

std::string ToJson(const ScheduleDiff& diff) {
  nlohmann::json summary = {{"equal", diff.equal},
                            {"before", ToJson(diff.before)},
                            {"after", ToJson(diff.after)},
                            {"placement", nlohmann::json::array()}};
  const auto by_kind = CountByKind(diff);
  for (int kind = 0; kind < kNumKinds; ++kind)
    summary["counts"][ToString(static_cast<ChangeKind>(kind))] = by_kind[kind];
  for (const int stage : diff.relocated_stages) {
    summary["placement"].push_back(
        {{"stage", stage},
         {"before", diff.before.schedule.placement[stage]},
         {"after", diff.after.schedule.placement[stage]}});
  }
  // There may be millions of changes, so they are streamed.
  std::string out = "{\n  \"changes\": [";
  out.reserve(100 * diff.changes.size());
  const char* separator = "\n    ";
  const auto place = [&](const char* key, ActionRef ref) {
    if (ref.rank != kNone)
      absl::StrAppend(&out, key, "[", ref.rank, ", ", ref.index, "]");
  };
  for (const Change& change : diff.changes) {
    absl::StrAppend(&out, std::exchange(separator, ",\n    "), R"({"kind": ")",
                    ToString(change.kind), R"(", "action": ")",
                    ToString(change.action), "\"");
    place(", \"before\": ", change.before);
    place(", \"after\": ", change.after);
    place(", \"weight\": ", change.weight);
    if (change.cost.state == ChangeCost::State::kKnown) {
      absl::StrAppend(&out, ", \"cost\": ", ExactNumber(change.cost.step),
                      ", \"memory_cost\": ", ExactNumber(change.cost.memory));
    }
    if (change.cost.step_by_itself != 0)
      absl::StrAppend(&out, ", \"cost_by_itself\": ",
                      ExactNumber(change.cost.step_by_itself));
    out += '}';
  }
  out += "]," + DumpJson(summary).substr(1);
  return out;
}

absl::StatusOr<std::string> ToHtml(const ScheduleDiff& diff, int limit) {
  PIPELOOM_ASSIGN_OR_RETURN(
      const viz::Picture before,
      viz::MakePicture(diff.before.schedule, {.costs = diff.before.costs}));
  PIPELOOM_ASSIGN_OR_RETURN(
      const viz::Picture after,
      viz::MakePicture(diff.after.schedule, {.costs = diff.after.costs}));
  std::vector<std::string> summary = DescribeLayout(diff, limit);
  std::ranges::move(DescribeOutcome(diff), std::back_inserter(summary));
  std::vector<std::string> described;
  const size_t listed = Listed(diff.changes.size(), limit);
  described.reserve(listed);
  for (size_t i = 0; i < listed; ++i) {
    const Change& change = diff.changes[i];
    described.push_back(absl::StrCat("rank ", change.place().rank, ": ",
                                     ToString(change.kind), " ",
                                     Describe(diff, change)));
  }
  return viz::DrawDiffHtml(before, after, diff.changes, described, summary);
}

}  // namespace

absl::StatusOr<std::string> PrintDiff(const ScheduleDiff& diff,
                                      const PrintDiffOptions& options) {
  switch (options.format) {
    case OutputFormat::kText:
      return ToText(diff, options);
    case OutputFormat::kJson:
      return ToJson(diff);
    case OutputFormat::kHtml:
      return ToHtml(diff, options.max_changes);
    default:
      return absl::InvalidArgumentError(
          absl::StrCat("a diff cannot be written as ", ToString(options.format),
                       "; use text, json or html"));
  }
}

}  // namespace pipeloom

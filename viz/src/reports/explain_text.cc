// ExplanationAsText() of explain.h.

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "ir/src/formats/figures_json.h"
#include "pipeloom/viz/explain.h"
#include "support/strings.h"
#include "support/text.h"
#include "viz/src/draw/ink.h"
#include "viz/src/draw/legend.h"
#include "viz/src/draw/strings.h"

namespace pipeloom {
namespace {

using Cells = std::vector<std::string>;

constexpr int kShownStretches = 6;
constexpr int kShownRanks = 8;
constexpr int kShownGaps = 3;

// Steps [first, last] of the critical path, on one rank or passing through.
struct Stretch {
  int first, last;
  bool stays;
};

std::vector<Stretch> FindStretches(const std::vector<PathStep>& path) {
  std::vector<Stretch> stretches;
  for (int first = 0, last = 0; first < path.size(); first = ++last) {
    while (last + 1 < path.size() &&
           path[last + 1].at.rank == path[first].at.rank)
      ++last;
    const bool stays = last - first >= 2;
    if (!stays && !stretches.empty() && !stretches.back().stays) {
      stretches.back().last = last;
    } else {
      stretches.push_back({first, last, stays});
    }
  }
  return stretches;
}

class ExplanationWriter {
 public:
  ExplanationWriter(const Explanation& explanation, const TextStyle& style)
      : explanation_(explanation),
        schedule_(explanation.schedule),
        analysis_(explanation.analysis),
        timeline_(analysis_.timeline),
        style_(style) {}

  std::string Write() && {
    Say(absl::StrCat(Printable(schedule_.name),
                     schedule_.name.empty() ? "" : "  ",
                     viz::DescribeShape(schedule_)),
        "1");
    Say(viz::DescribeFigures(timeline_));
    WriteBound();
    WritePath();
    WriteRanks();
    WriteGaps();
    WriteMemory();
    if (const std::optional<Advice>& advice = explanation_.advice) {
      out_ += '\n';
      Say("try: " + Describe(*advice, timeline_), "32");
    }
    return std::move(out_);
  }

 private:
  void Say(const std::string& text, const char* ink = "", int indent = 0) {
    for (const std::string& line :
         viz::Wrap(text, std::max(style_.width, viz::kLeastWidth) - indent))
      absl::StrAppend(&out_, std::string(indent, ' '),
                      Styled(line, ink, style_.color), "\n");
  }

  void Section(const std::string& title) {
    out_ += '\n';
    Say(title, "1");
  }

  void Tabulate(const std::vector<Cells>& rows, const std::string& align) {
    for (const absl::string_view line :
         absl::StrSplit(Table(rows, align), '\n', absl::SkipEmpty()))
      absl::StrAppend(&out_, "  ", line, "\n");
  }

  std::string Name(ActionRef at) const {
    return viz::Label(schedule_, schedule_.at(at));
  }
  const Interval& TimeOf(ActionRef at) const {
    return timeline_.rows[at.rank][at.index];
  }

  void WriteBound() {
    const double bound = explanation_.bound.value_or(0);
    const double unlimited = explanation_.bound_with_any_memory.value_or(0);
    if (bound <= 0) return;
    const double over = timeline_.step / bound - 1;
    Say(absl::StrCat(
        over < 1e-9 ? "the step is at"
                    : absl::StrCat("the step is ", Percent(over), " over"),
        " the tuner's bound of ", Number(bound),
        " for this placement and memory",
        Number(unlimited) == Number(bound)
            ? ""
            : absl::StrCat(" (", Number(unlimited), " with any memory)")));
  }

  Cells StretchRow(const Stretch& stretch) const {
    const std::vector<PathStep>& path = analysis_.critical_path;
    const ActionRef first = path[stretch.first].at,
                    last = path[stretch.last].at;
    std::vector<std::string> names;
    for (int i = stretch.first; i <= stretch.last; ++i) {
      if (stretch.last - stretch.first > 5 && i == stretch.first + 3) {
        names.emplace_back("...");
        i = stretch.last - 1;
      }
      names.push_back(Name(path[i].at));
    }
    const auto [low, high] = std::ranges::minmax(
        std::ranges::subrange(path.begin() + stretch.first,
                              path.begin() + stretch.last + 1),
        {}, [](const PathStep& step) { return step.at.rank; });
    return {Number(TimeOf(first).start), Number(TimeOf(last).end),
            absl::StrCat(low.at.rank, low.at.rank == high.at.rank
                                          ? ""
                                          : absl::StrCat("-", high.at.rank)),
            absl::StrJoin(names, " ")};
  }

  void WritePath() {
    const std::vector<PathStep>& path = analysis_.critical_path;
    std::array<double, 4> kinds = {};
    double transit = 0, copies = 0, overlapped = 0;
    int held = 0;
    for (const PathStep& step : path) {
      ForEachPart(schedule_.at(step.at), [&](const Action& part) {
        kinds[static_cast<int>(part.kind)] += explanation_.costs.Duration(part);
        overlapped += explanation_.costs.Duration(part);
      });
      overlapped -= explanation_.costs.Duration(schedule_.at(step.at));
      (step.via == Cause::Kind::kCopy ? copies : transit) += step.delay;
      held += step.via == Cause::Kind::kHeldToEnd ||
              step.via == Cause::Kind::kHeldToStart;
    }
    std::vector<std::string> shares;
    for (int kind = 0; kind < kinds.size(); ++kind) {
      if (kinds[kind] == 0) continue;
      shares.push_back(
          absl::StrCat(std::string(ToString(static_cast<ActionKind>(kind))),
                       " ", Number(kinds[kind])));
    }
    if (transit > 0) shares.push_back("transfers " + Number(transit));
    if (copies > 0) shares.push_back("copies " + Number(copies));
    if (explanation_.costs.overlap > 0 && overlapped > 1e-9 * timeline_.step)
      shares.push_back("overlap " + Number(-overlapped));
    if (timeline_.optimizer_step > 0)
      shares.push_back("optimiser " + Number(timeline_.optimizer_step));
    Section(
        absl::StrCat("critical path: ", Count(path.size(), "action", "actions"),
                     "; ", absl::StrJoin(shares, ", "),
                     held == 0 ? ""
                               : "; " + Count(held, "wait", "waits") +
                                     " for the order of messages"));
    const std::vector<Stretch> stretches = FindStretches(path);
    // Of many, the two at the ends and the longest.
    std::vector<int> shown(stretches.size());
    for (int i = 0; i < shown.size(); ++i) shown[i] = i;
    std::ranges::stable_sort(shown, std::greater(), [&](int i) {
      return std::pair(i == 0 || i + 1 == stretches.size(),
                       TimeOf(path[stretches[i].last].at).end -
                           TimeOf(path[stretches[i].first].at).start);
    });
    shown.resize(std::min<size_t>(shown.size(), kShownStretches));
    std::ranges::sort(shown);
    std::vector<Cells> rows = {{"from", "to", "ranks", "actions"}};
    for (const int i : shown) rows.push_back(StretchRow(stretches[i]));
    Tabulate(rows, "rrll");
    if (const size_t rest = stretches.size() - shown.size(); rest > 0)
      Say("and " + Count(rest, "shorter stretch", "shorter stretches") +
              " between these",
          "2", 2);
  }

  void WriteRanks() {
    const std::vector<int>& ranks = explanation_.ranks;
    const std::vector<RankAnalysis>& accounts = analysis_.ranks;
    const int count = std::min<int>(ranks.size(), kShownRanks);
    Section(count == ranks.size()
                ? "idle time"
                : absl::StrCat("idle time of ", count, " of ", ranks.size(),
                               " ranks; --ranks picks others"));
    std::vector<Cells> rows = {{"rank", "busy"}};
    std::vector<double RankAnalysis::*> columns = {&RankAnalysis::busy};
    for (const auto& [title, field] :
         {std::pair{"warm-up", &RankAnalysis::warm_up},
          {"activations", &RankAnalysis::activations},
          {"gradients", &RankAnalysis::gradients},
          {"message order", &RankAnalysis::held},
          {"transfers", &RankAnalysis::transfers},
          {"reloads", &RankAnalysis::copies},
          {"drain", &RankAnalysis::drain}}) {
      const auto member = field;
      if (std::ranges::none_of(ranks, [&](int rank) {
            return accounts[rank].*member > 1e-9 * timeline_.step;
          }))
        continue;
      rows[0].emplace_back(title);
      columns.push_back(field);
    }
    rows[0].insert(rows[0].end(), {"peak memory", "at"});
    for (int i = 0; i < count; ++i) {
      const int rank = ranks[i * (ranks.size() - 1) / std::max(count - 1, 1)];
      Cells& row = rows.emplace_back(Cells{absl::StrCat(rank)});
      for (const auto field : columns)
        row.push_back(Number(accounts[rank].*field));
      row.push_back(
          MemoryText(timeline_.peak_memory[rank], timeline_.has_units));
      row.push_back(
          accounts[rank].peak.rank == kNone ? "" : Name(accounts[rank].peak));
    }
    Tabulate(rows, std::string(rows[0].size() - 1, 'r') + "l");
  }

  void WriteGaps() {
    const std::vector<Gap>& gaps = explanation_.gaps;
    if (!gaps.empty()) Section("longest gaps");
    for (int i = 0; i < std::min<int>(gaps.size(), kShownGaps); ++i) {
      const Gap& gap = gaps[i];
      Say(absl::StrFormat("%s on rank %d, from %s: %s",
                          Number(gap.time.end - gap.time.start), gap.next.rank,
                          Number(gap.time.start), Describe(gap, schedule_)),
          "", 2);
    }
  }

  void WriteMemory() {
    const int rank = std::ranges::max(explanation_.ranks, {}, [&](int each) {
      return timeline_.peak_memory[each];
    });
    const RankAnalysis& account = analysis_.ranks[rank];
    if (timeline_.peak_memory[rank] <= 0) return;
    const bool in_row = account.peak.rank != kNone;
    Section(absl::StrFormat(
        "memory peaks at %s on rank %d, in %s",
        MemoryText(timeline_.peak_memory[rank], timeline_.has_units), rank,
        in_row ? Name(account.peak) + " at time " +
                     Number(TimeOf(account.peak).start)
               : "the optimiser's step"));
    if (HasParts(timeline_))
      Say(Describe(timeline_.parts[rank], timeline_.has_units), "", 2);
    if (in_row) Say("alive: " + Describe(account.alive), "", 2);
  }

  const Explanation& explanation_;
  const Schedule& schedule_;
  const Analysis& analysis_;
  const Timeline& timeline_;
  const TextStyle& style_;
  std::string out_;
};

}  // namespace

std::string ExplanationAsText(const Explanation& explanation,
                              const TextStyle& style) {
  return ExplanationWriter(explanation, style).Write();
}

}  // namespace pipeloom

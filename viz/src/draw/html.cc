// viz/src/html/model.js describes the data that this writes.

#include "viz/src/draw/html.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "html_sources.h"
#include "pipeloom/ir/status_macros.h"
#include "support/json.h"
#include "support/strings.h"
#include "support/text.h"
#include "viz/src/draw/legend.h"
#include "viz/src/draw/strings.h"

namespace pipeloom::viz {
namespace {

constexpr int kMeasuredSteps = 10;

// A JSON list of what `write` returns for each of `items`.
template <typename Items, typename Write>
std::string List(const Items& items, Write&& write) {
  std::string out = "[";
  for (const auto& item : items)
    absl::StrAppend(&out, out.size() > 1 ? "," : "", write(item));
  return out + "]";
}

std::string Time(double time) { return absl::StrFormat("%.10g", time); }

std::string Place(ActionRef ref) {
  return ref.rank == kNone ? "null"
                           : absl::StrCat("[", ref.rank, ",", ref.index, "]");
}

std::string Lines(const std::vector<std::string>& lines) {
  return List(lines, [](const std::string& line) { return JsonString(line); });
}

// A compute action, with its place in its row and its time.
struct Run {
  Action action;
  int index;
  Interval time;
};
using Runs = std::vector<std::vector<Run>>;

std::string Cells(const Runs& rows, const Costs& costs) {
  return List(rows, [&](const std::vector<Run>& row) {
    return List(row, [&](const Run& run) {
      std::string out;
      int half = run.action.kind == ActionKind::kOverlap ? 1 : 0;
      ForEachPart(run.action, [&](const Action& part) {
        const Interval time = TimeOfPart(run.action, part, run.time, costs);
        absl::StrAppend(&out, out.empty() ? "" : ",",
                        static_cast<int>(part.kind), ",", part.stage, ",",
                        part.microbatch, ",", half++, ",", run.index, ",",
                        Time(time.start), ",", Time(time.end));
      });
      return out;
    });
  });
}

// The members that say how the stages of a layer are placed and joined.
std::string Stages(const Picture& picture) {
  const Schedule& schedule = *picture.schedule;
  return absl::StrCat(
      R"("microbatches":)", schedule.num_microbatches, R"(,"pale":)",
      List(PaleStages(schedule.placement),
           [](bool pale) { return pale ? 1 : 0; }),
      R"(,"skips":)", List(schedule.skips, [](Skip skip) {
        return absl::StrCat("[", skip.source, ",", skip.destination, "]");
      }));
}

// The members that say why each action started when it did. Most only follow
// the action before them, and are left out.
std::string Waits(const Causes& causes, ActionRef last) {
  std::string waits;
  for (int rank = 0; rank < causes.size(); ++rank) {
    for (int index = 0; index < causes[rank].size(); ++index) {
      const auto& [kind, after, input, delay] = causes[rank][index];
      if (kind == Cause::Kind::kRank) continue;
      absl::StrAppend(&waits, waits.empty() ? "" : ",", rank, ",", index, ",",
                      static_cast<int>(kind), ",", after.rank, ",", after.index,
                      ",", input.rank, ",", input.index);
    }
  }
  return absl::StrCat(R"("waits":[)", waits, R"(],"last":)", Place(last));
}

std::string Suspects(const Picture& picture) {
  return List(picture.suspects, [&](ActionRef ref) {
    const auto found = std::ranges::find(picture.cycle, ref);
    return absl::StrCat(
        R"({"rank":)", ref.rank, R"(,"index":)", ref.index, R"(,"time":)",
        Time(picture.IssueTime(ref)), R"(,"label":)",
        JsonString(Label(*picture.schedule, picture.action(ref))),
        R"(,"wait":)",
        found == picture.cycle.end() ? 0 : found - picture.cycle.begin() + 1,
        "}");
  });
}

// The member that has each rank's copies, if there are any.
std::string CopyBars(const Picture& picture) {
  const Schedule& schedule = *picture.schedule;
  if (!HasCopies(schedule)) return "";
  std::vector<std::vector<std::string>> rows(schedule.num_ranks());
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    for (int index = 0; index < schedule.rows[rank].size(); ++index) {
      const ActionKind kind = schedule.rows[rank][index].kind;
      if (!IsCopy(kind)) continue;
      const Interval& time = picture.time({rank, index});
      rows[rank].push_back(absl::StrCat("[", Time(time.start), ",",
                                        Time(time.end), ",",
                                        JsonString(FillColor(kind)), "]"));
    }
  }
  return R"(,"copies":)" + List(rows, [](const auto& row) {
           return List(row, [](const std::string& bar) { return bar; });
         });
}

std::string PredictedLayer(const Picture& picture, const std::string& label,
                           const std::vector<ActionRef>& changed) {
  const Schedule& schedule = *picture.schedule;
  Runs runs(schedule.num_ranks());
  std::vector<std::vector<std::string>> issued(schedule.num_ranks());
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    for (int index = 0; index < schedule.rows[rank].size(); ++index) {
      const Action& action = schedule.rows[rank][index];
      if (IsCompute(action.kind)) {
        runs[rank].push_back({action, index, picture.time({rank, index})});
      } else {
        issued[rank].push_back(Label(schedule, action));
      }
    }
  }
  return absl::StrCat(
      R"({"label":)", JsonString(label), R"(,"figures":)",
      JsonString(DescribeShape(schedule) + "; " + DescribeFigures(picture)),
      ",", Stages(picture), ",",
      Waits(picture.causes, LastToEnd(schedule, picture.timeline.rows)),
      R"(,"messages":)", HasMessages(schedule) ? "true" : "false",
      R"(,"bytes":)", picture.costs.has_units ? "true" : "false",
      R"(,"cells":)", Cells(runs, picture.costs), R"(,"issued":)",
      List(issued,
           [](const auto& row) { return JsonString(absl::StrJoin(row, " ")); }),
      R"(,"memory":)",
      List(picture.memory,
           [](const auto& samples) {
             return List(samples, [](const MemorySample& sample) {
               return Time(sample.time) + "," + ExactNumber(sample.value);
             });
           }),
      CopyBars(picture), R"(,"suspects":)", Suspects(picture), R"(,"changed":)",
      List(changed, Place), "}");
}

// Each step's compute, by rank and in order of time.
absl::StatusOr<std::map<int64_t, Runs>> SortSteps(const Schedule& schedule,
                                                  const Trace& trace) {
  using Key = std::tuple<int, ActionKind, int, int>;
  absl::flat_hash_map<Key, int> places;
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    for (int index = 0; index < schedule.rows[rank].size(); ++index) {
      ForEachPart(schedule.rows[rank][index], [&](const Action& part) {
        places[{rank, part.kind, part.stage, part.microbatch}] = index;
      });
    }
  }
  std::map<int64_t, Runs> steps;
  for (const TraceSpan& span : trace.spans) {
    if (!span.action || !IsCompute(span.action->kind)) continue;
    int index = kNone;
    bool known = true;
    ForEachPart(*span.action, [&](const Action& part) {
      const auto found =
          places.find(Key{span.rank, part.kind, part.stage, part.microbatch});
      known = known && found != places.end();
      if (known) index = found->second;
    });
    if (!known) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the trace is of another schedule: it has ", ToString(*span.action),
          " on rank ", span.rank, ", and this schedule does not"));
    }
    Runs& runs = steps[span.step];
    runs.resize(schedule.num_ranks());
    runs[span.rank].push_back({*span.action, index, {span.start, span.end}});
    if (steps.size() > kMeasuredSteps) steps.erase(steps.begin());
  }
  if (steps.empty())
    return absl::InvalidArgumentError("the trace holds no compute action");
  for (auto& [step, runs] : steps) {
    for (std::vector<Run>& row : runs) {
      std::ranges::stable_sort(row, std::less(),
                               [](const Run& run) { return run.time.start; });
      const auto early =
          std::ranges::adjacent_find(row, std::greater(), &Run::index);
      if (early == row.end()) continue;
      return absl::InvalidArgumentError(absl::StrCat(
          "the trace is of another schedule: it has ", ToString(early->action),
          " before ", ToString((early + 1)->action), " in step ", step,
          ", and this schedule does not"));
    }
  }
  return steps;
}

// Where costs have no unit, a measured step is scaled until its compute adds up
// to the same as the prediction's. What differs is then where the time went.
std::string MeasuredLayer(const Picture& picture, int64_t step, Runs runs,
                          bool in_milliseconds) {
  std::vector<double> starts;
  double end = 0, measured = 0, predicted = 0, busiest = 0;
  for (const std::vector<Run>& row : runs) {
    if (!row.empty()) starts.push_back(row.front().time.start);
    double busy = 0;
    for (const Run& run : row) {
      end = std::max(end, run.time.end);
      busy += run.time.end - run.time.start;
      predicted += picture.costs.Duration(run.action);
    }
    measured += busy;
    busiest = std::max(busiest, busy);
  }
  const double start = std::ranges::min(starts);
  const double unit = !in_milliseconds && measured > 0 && predicted > 0
                          ? measured / predicted
                          : 1000;
  for (std::vector<Run>& row : runs) {
    for (Run& run : row)
      run.time = {(run.time.start - start) / unit,
                  (run.time.end - start) / unit};
  }
  const Schedule& schedule = *picture.schedule;
  std::vector<std::vector<Interval>> times;
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    times.emplace_back(schedule.rows[rank].size(), Interval{-1, -1});
    for (const Run& run : runs[rank]) times[rank][run.index] = run.time;
  }
  const double length = end - start;
  const std::string figures = absl::StrFormat(
      "step %s ms, against %s ms predicted%s; bubble %s", Number(length / 1000),
      Number(picture.timeline.step * unit / 1000),
      in_milliseconds ? "" : " at " + Number(unit / 1000) + " ms a unit",
      Percent(length > 0 ? std::max(0.0, 1 - busiest / length) : 0));
  return absl::StrCat(
      R"({"label":"measured","step":)", step, R"(,"unit":)",
      ExactNumber(unit / 1000), R"(,"figures":)", JsonString(figures), ",",
      Stages(picture), ",",
      Waits(FindCauses(schedule, times, {}), LastToEnd(schedule, times)),
      R"(,"cells":)", Cells(runs, picture.costs), "}");
}

// `members` are those of the page's data object, but for the title and colours.
std::string Page(const std::string& title, const std::string& members) {
  constexpr ActionKind kKinds[] = {
      ActionKind::kForward, ActionKind::kBackwardInput,
      ActionKind::kBackwardWeight, ActionKind::kBackward};
  const std::string data = absl::StrCat(
      R"({"title":)", JsonString(Printable(title)), R"(,"colors":)",
      List(kKinds,
           [](ActionKind kind) {
             return Lines({FillColor(kind), FillColor(kind, /*pale=*/true)});
           }),
      ",", members, "}");
  // Text that is put in is not searched again. Without a "<", the data cannot
  // end its <script> element.
  return absl::StrReplaceAll(
      kPageHtml, {{"{{title}}", XmlText(title)},
                  {"{{style}}", kPageCss},
                  {"{{data}}", absl::StrReplaceAll(data, {{"<", "\\u003c"}})},
                  {"{{script}}", absl::StrCat(kModelJs, kDrawJs, kPageJs)}});
}

// The places on one side of a diff that a change, or a stage's new rank, marks.
std::vector<ActionRef> Changed(const Schedule& schedule, const Schedule& other,
                               const std::vector<Change>& changes,
                               bool is_after) {
  std::vector<ActionRef> places;
  for (const Change& change : changes) {
    places.push_back(is_after ? change.after : change.before);
    if (is_after == (change.kind == ChangeKind::kSplit))
      places.push_back(change.weight);
  }
  std::erase(places, ActionRef{});
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    for (int index = 0; index < schedule.rows[rank].size(); ++index) {
      const int stage = schedule.rows[rank][index].stage;
      if (stage < other.num_stages() && other.placement[stage] != rank)
        places.push_back({rank, index});
    }
  }
  return places;
}

}  // namespace

absl::StatusOr<std::string> DrawHtml(const Picture& picture,
                                     const std::optional<Trace>& measured,
                                     bool in_milliseconds) {
  std::string layers = PredictedLayer(picture, "predicted", {});
  if (measured) {
    PIPELOOM_ASSIGN_OR_RETURN(auto steps,
                              SortSteps(*picture.schedule, *measured));
    for (auto& [step, runs] : steps)
      absl::StrAppend(
          &layers, ",",
          MeasuredLayer(picture, step, std::move(runs), in_milliseconds));
  }
  return Page(picture.schedule->name,
              absl::StrCat(R"("ranks":)", List(picture.ranks, std::identity()),
                           R"(,"selection":)",
                           List(picture.microbatches.ranges,
                                [](const auto& range) {
                                  return absl::StrCat("[", range.first, ",",
                                                      range.second, "]");
                                }),
                           R"(,"window":[)", Time(picture.window.start), ",",
                           Time(picture.window.end), R"(],"faults":)",
                           Lines(DescribeFaults(picture)), R"(,"layers":[)",
                           layers, "]"));
}

std::string DrawDiffHtml(const Picture& before, const Picture& after,
                         const std::vector<Change>& changes,
                         const std::vector<std::string>& described,
                         const std::vector<std::string>& summary) {
  const Schedule& a = *before.schedule;
  const Schedule& b = *after.schedule;
  size_t next = 0;
  const std::string listed = List(described, [&](const std::string& text) {
    const Change& change = changes[next++];
    return absl::StrCat(R"({"text":)", JsonString(text), R"(,"before":)",
                        Place(change.before), R"(,"after":)",
                        Place(change.after), "}");
  });
  return Page(
      absl::StrCat(a.name, " \u2192 ", b.name),
      absl::StrCat(R"("ranks":)",
                   List((a.num_ranks() > b.num_ranks() ? before : after).ranks,
                        std::identity()),
                   R"(,"summary":)", Lines(summary), R"(,"changes":)", listed,
                   R"(,"unlisted":)", changes.size() - described.size(),
                   R"(,"layers":[)",
                   PredictedLayer(before, "before",
                                  Changed(a, b, changes, /*is_after=*/false)),
                   ",",
                   PredictedLayer(after, "after",
                                  Changed(b, a, changes, /*is_after=*/true)),
                   "]"));
}

}  // namespace pipeloom::viz

#include "viz/src/draw/legend.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "support/strings.h"
#include "viz/src/draw/strings.h"

namespace pipeloom::viz {

std::string Label(const Schedule& schedule, const Action& action) {
  std::string label = ToString(action);
  if (action.kind == ActionKind::kOverlap) label.resize(label.find(')') + 1);
  if (const int peer = PeerOf(schedule, action); peer != kNone)
    absl::StrAppend(&label, IsSend(action.kind) ? "->" : "<-", peer);
  return label;
}

std::string DescribeShape(const Schedule& schedule) {
  std::string text = absl::StrCat(
      Count(schedule.num_ranks(), "rank", "ranks"), ", ",
      Count(schedule.num_stages(), "stage", "stages"), ", ",
      Count(schedule.num_microbatches, "microbatch", "microbatches"));
  if (!schedule.skips.empty()) text += ", skip connections";
  for (const Skip& skip : schedule.skips)
    absl::StrAppend(&text, " ", skip.source, "->", skip.destination);
  return text;
}

std::string DescribeFigures(const Picture& picture) {
  if (!picture.predicted)
    return "its compute cannot run, so the times are only a sketch";
  return (picture.faults.empty() ? "" : "once it is mended: ") +
         DescribeFigures(picture.timeline);
}

std::string DescribeFigures(const Figures& figures) {
  return absl::StrCat("step ", TimeText(figures, figures.step), ", span ",
                      TimeText(figures, figures.span), ", bubble ",
                      Percent(figures.bubble), ", peak memory ",
                      MemoryText(figures.most_memory(), figures.has_units));
}

std::vector<std::string> DescribeFaults(const Picture& picture) {
  constexpr int kShownWaits = 32;
  std::vector<std::string> lines = picture.faults;
  const std::vector<ActionRef>& cycle = picture.cycle;
  for (size_t i = 0; i < cycle.size(); ++i) {
    if (i == kShownWaits) {
      lines.push_back(absl::StrCat(cycle.size() - i, " more close the cycle"));
      break;
    }
    const ActionRef from = cycle[i];
    const ActionRef to = cycle[(i + 1) % cycle.size()];
    lines.push_back(absl::StrCat(
        i + 1, ". ", ToString(picture.action(from)), " on rank ", from.rank,
        from.rank == to.rank ? " stands behind " : " waits for ",
        ToString(picture.action(to)),
        from.rank == to.rank ? "" : absl::StrCat(" on rank ", to.rank)));
  }
  return lines;
}

const char* Meaning(ActionKind kind) {
  if (IsCopy(kind)) return kind == ActionKind::kOffload ? "OFFLOAD" : "RELOAD";
  constexpr const char* kMeanings[] = {"F forward", "I input gradient",
                                       "W weight gradient", "B backward",
                                       "(F;B) overlapped"};
  return kMeanings[static_cast<int>(kind)];
}

const char* FillColor(ActionKind kind, bool pale) {
  switch (kind) {
    case ActionKind::kForward:
      return pale ? "#b4d0ec" : "#77aadd";
    case ActionKind::kBackwardInput:
      return pale ? "#f6ecbd" : "#eedd88";
    case ActionKind::kBackwardWeight:
      return pale ? "#98dac7" : "#44bb99";
    case ActionKind::kBackward:
      return pale ? "#f6beab" : "#ee8866";
    case ActionKind::kOffload:
      return "#aa88cc";
    case ActionKind::kReload:
      return "#ee99cc";
    default:
      return "#dddddd";
  }
}

std::vector<bool> PaleStages(const std::vector<int>& placement) {
  std::map<int, int> seen;
  std::vector<bool> pale;
  pale.reserve(placement.size());
  for (const int rank : placement) pale.push_back(seen[rank]++ % 2 == 1);
  return pale;
}

}  // namespace pipeloom::viz

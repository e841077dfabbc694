// Changes in words.

#include <string>

#include "absl/strings/str_cat.h"
#include "pipeloom/ir/changes.h"
#include "support/strings.h"

namespace pipeloom {
namespace {

std::string Where(const Schedule& schedule, ActionRef place) {
  if (place.index == 0) return "the start";
  return "after " + ToString(schedule.at({place.rank, place.index - 1}));
}

}  // namespace

const char* ToString(ChangeKind kind) {
  constexpr const char* kNames[] = {"moved",    "split", "fused",  "paired",
                                    "unpaired", "added", "removed"};
  return kNames[static_cast<int>(kind)];
}

std::string Describe(const Change& change, const Schedule& before,
                     const Schedule& after) {
  const Action& action = change.action;
  std::string name = ToString(action);
  const auto halves = [&] {
    return absl::StrCat(ToString(Action::I(action.stage, action.microbatch)),
                        " and ",
                        ToString(Action::W(action.stage, action.microbatch)));
  };
  const auto parts = [&] {
    return absl::StrCat(ToString(action.forward_half()), " and ",
                        ToString(action.backward_half()));
  };
  switch (change.kind) {
    case ChangeKind::kMoved:
      if (change.before.rank != change.after.rank) {
        return absl::StrCat(name, " from rank ", change.before.rank, " to ",
                            Where(after, change.after));
      }
      return absl::StrCat(name, " from ", Where(before, change.before), " to ",
                          Where(after, change.after));
    case ChangeKind::kSplit:
      if (change.weight.rank == kNone)
        return absl::StrCat(name, " into an I, with no W");
      return absl::StrCat(name, " into ", halves(), ", the W ",
                          change.weight.index == 0 ? "at " : "",
                          Where(after, change.weight));
    case ChangeKind::kFused:
      return absl::StrCat(halves(), " into ", name);
    case ChangeKind::kPaired:
    case ChangeKind::kUnpaired:
      return parts();
    case ChangeKind::kAdded:
      return absl::StrCat(name, change.after.index == 0 ? " at " : " ",
                          Where(after, change.after));
    case ChangeKind::kRemoved:
      break;
  }
  return name;
}

std::string ToString(const ChangeCost& cost) {
  std::string text;
  const auto add = [&](const char* figure, double amount) {
    if (amount == 0) return;
    absl::StrAppend(&text, text.empty() ? "" : ", ", figure,
                    amount > 0 ? " +" : " ", Number(amount));
  };
  add("step", cost.step);
  add("step", cost.step_by_itself);
  if (cost.step_by_itself != 0) text += " by itself";
  add("memory", cost.memory);
  return text;
}

}  // namespace pipeloom

// An analysis in words.

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "pipeloom/ir/analysis.h"

namespace pipeloom {
namespace {

constexpr int kListedGroups = 4;

// "0-3,7"
std::string AsRanges(const std::vector<int>& numbers) {
  std::vector<std::string> ranges;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    if (ranges.size() == kListedGroups) {
      ranges.emplace_back("...");
      break;
    }
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1)
      ++last;
    ranges.push_back(absl::StrCat(
        numbers[first], last > first ? absl::StrCat("-", numbers[last]) : ""));
  }
  return absl::StrJoin(ranges, ",");
}

}  // namespace

std::string Describe(const Gap& gap, const Schedule& schedule) {
  const auto name = [&](ActionRef at) { return ToString(schedule.at(at)); };
  const auto on_rank = [&](ActionRef at) {
    return absl::StrCat(name(at), " on rank ", at.rank);
  };
  if (gap.cause.kind == Cause::Kind::kCopy)
    return absl::StrCat(name(gap.next), " waits for ", name(gap.cause.input));
  std::string text =
      absl::StrCat(name(gap.next), " waits for the ",
                   gap.awaits_activation ? "activation" : "gradient", " from ",
                   on_rank(gap.cause.input));
  if (gap.cause.kind != Cause::Kind::kInput) {
    absl::StrAppend(
        &text, ", which the order of messages holds until ",
        on_rank(gap.cause.after),
        gap.cause.kind == Cause::Kind::kHeldToStart ? " starts" : " ends");
  } else if (gap.ready == gap.cause.input) {
    absl::StrAppend(&text, ", which stands behind ", name(gap.ahead));
  } else if (gap.ready.rank != kNone) {
    absl::StrAppend(&text, "; ", on_rank(gap.ready), " stands behind ",
                    name(gap.ahead));
  }
  return text;
}

std::string Describe(const std::vector<Activation>& alive) {
  std::map<std::pair<int, bool>, std::vector<int>> groups;
  for (const Activation& held : alive)
    groups[{held.stage, held.awaits_weight}].push_back(held.microbatch);
  std::vector<std::string> parts;
  for (const auto& [key, microbatches] : groups) {
    if (parts.size() == kListedGroups) {
      parts.push_back(absl::StrCat(groups.size() - parts.size(), " more"));
      break;
    }
    const bool one = microbatches.size() == 1;
    parts.push_back(absl::StrCat("stage ", key.first, "'s microbatch",
                                 one ? " " : "es ", AsRanges(microbatches),
                                 !key.second ? ""
                                 : one       ? ", until its W"
                                             : ", until their W"));
  }
  return absl::StrJoin(parts, "; ");
}

}  // namespace pipeloom

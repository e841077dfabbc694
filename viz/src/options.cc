#include "pipeloom/viz/options.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "support/text.h"

namespace pipeloom {
namespace {

constexpr const char* kFormatNames[] = {"text", "csv", "json", "proto",
                                        "dot",  "svg", "html", "perfetto"};

}  // namespace

const char* ToString(OutputFormat format) {
  return kFormatNames[static_cast<int>(format)];
}

absl::StatusOr<OutputFormat> ParseOutputFormat(std::string_view name) {
  for (int i = 0; i < std::ssize(kFormatNames); ++i) {
    if (name == kFormatNames[i]) return static_cast<OutputFormat>(i);
  }
  return absl::InvalidArgumentError(
      absl::StrCat("unknown format \"", Printable(name), "\"; use ",
                   absl::StrJoin(kFormatNames, ", ")));
}

bool Selection::Contains(int index) const {
  return all() || std::ranges::any_of(ranges, [&](const auto& range) {
           return range.first <= index && index <= range.second;
         });
}

absl::StatusOr<Selection> ParseSelection(std::string_view text) {
  Selection selection;
  const std::vector<std::string> parts = absl::StrSplit(std::string(text), ',');
  for (const std::string& part : parts) {
    const size_t dash = part.find('-');
    const std::string end =
        dash == std::string::npos ? part : part.substr(dash + 1);
    int first = 0;
    int last = std::numeric_limits<int>::max();
    if (!absl::SimpleAtoi(part.substr(0, dash), &first) ||
        (!end.empty() && !absl::SimpleAtoi(end, &last)) || last < first) {
      return absl::InvalidArgumentError(
          absl::StrCat("\"", Printable(part),
                       "\" is not a number or a rising range; write a list "
                       "such as 0,4-7,12-"));
    }
    selection.ranges.emplace_back(first, last);
  }
  return selection;
}

}  // namespace pipeloom

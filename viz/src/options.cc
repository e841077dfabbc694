#include "pipeloom/viz/options.h"

#include <algorithm>
#include <charconv>
#include <iterator>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "support/strings.h"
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

absl::Status Selection::Check(int count, const char* one,
                              const char* many) const {
  for (const auto& [first, last] : ranges) {
    if (first < 0 || first >= count || last < first) {
      return absl::InvalidArgumentError(
          absl::StrCat("there is no ", one, " ", first, ": the schedule has ",
                       Count(count, one, many), ", numbered from 0"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int>> Selection::AmongRanks(int count) const {
  if (absl::Status fits = Check(count); !fits.ok()) return fits;
  std::vector<int> indices;
  for (int index = 0; index < count; ++index) {
    if (Contains(index)) indices.push_back(index);
  }
  return indices;
}

absl::StatusOr<Interval> ParseInterval(std::string_view text) {
  Interval time{0, std::numeric_limits<double>::infinity()};
  const char* end = std::to_address(text.end());
  auto read = std::from_chars(std::to_address(text.begin()), end, time.start);
  bool sound = read.ec == std::errc() && read.ptr != end && *read.ptr == '-';
  if (sound && ++read.ptr != end) {
    read = std::from_chars(read.ptr, end, time.end);
    sound = read.ec == std::errc() && read.ptr == end;
  }
  if (sound && time.start >= 0 && time.start < time.end) return time;
  return absl::InvalidArgumentError(
      Quoted(text) + " is not a rising range of time, such as 10-25 or 10-");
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

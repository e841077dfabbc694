// Options that the printers share.

#ifndef PIPELOOM_VIZ_OPTIONS_H_
#define PIPELOOM_VIZ_OPTIONS_H_

#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/simulator.h"

namespace pipeloom {

// Each printer writes some of these, and refuses the others by name.
enum class OutputFormat {
  kText,
  kCsv,
  kJson,
  kProto,
  kDot,
  kSvg,
  kHtml,
  kPerfetto,
};

// "text", "csv", ...
const char* ToString(OutputFormat format);
absl::StatusOr<OutputFormat> ParseOutputFormat(std::string_view name);

struct TextStyle {
  // The columns that a timeline may fill. Less than 40 counts as 40.
  int width = 100;
  // Adds ANSI colours, and changes nothing else.
  bool color = false;
  // The lines of a screen. A timeline that needs more gives way to an overview.
  // Zero means no limit.
  int height = 0;
};

// Some of the ranks, or some of the microbatches.
struct Selection {
  // Both ends are included. No range at all selects everything.
  std::vector<std::pair<int, int>> ranges;

  bool all() const { return ranges.empty(); }
  bool Contains(int index) const;
  // Returns InvalidArgument for a range that starts at `count` or later.
  absl::Status Check(int count, const char* one = "rank",
                     const char* many = "ranks") const;
  // Check(), and then the selected ones.
  absl::StatusOr<std::vector<int>> AmongRanks(int count) const;
};

// Reads a list such as "0,4-7,12-", where an open range runs to the last.
absl::StatusOr<Selection> ParseSelection(std::string_view text);

// Reads "10-25.5", or "10-" for up to the end.
absl::StatusOr<Interval> ParseInterval(std::string_view text);

}  // namespace pipeloom

#endif  // PIPELOOM_VIZ_OPTIONS_H_

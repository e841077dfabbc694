#include "cli/split_files.h"

#include <filesystem>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "pipeloom/ir/costs_io.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/layers_io.h"
#include "pipeloom/ir/schedule_io.h"

namespace pipeloom::cli {

std::string RangesBeside(const std::string& schedule) {
  return std::filesystem::path(schedule).replace_extension(".ranges.json");
}

absl::StatusOr<std::optional<SplitFiles>> FindSplitFiles(
    const std::string& schedule, bool has_split,
    const std::string& costs_input) {
  if (IsStream(schedule)) return std::nullopt;
  const auto beside = [&](const char* ending) {
    return std::filesystem::path(schedule).replace_extension(ending).string();
  };
  const auto exists = [](const std::string& path) {
    std::error_code error;
    return std::filesystem::is_regular_file(path, error);
  };
  const auto refuse = [&](const std::string& other, const char* why) {
    return absl::InvalidArgumentError(absl::StrCat(
        "cannot write ", DisplayName(schedule), ": ", DisplayName(other), why,
        "; choose another name, or move that file away"));
  };
  SplitFiles files = {RangesBeside(schedule), beside(".stage-costs.json")};
  if (!has_split) {
    if (exists(files.ranges) && exists(files.costs) &&
        !Replaces(files.costs, costs_input))
      return refuse(files.ranges,
                    " would stand beside it, and is of another run");
    return std::nullopt;
  }
  if (exists(files.ranges) && !ReadLayerSplit(files.ranges).ok())
    return refuse(files.ranges, " goes with it, and now holds something else");
  if (exists(files.costs) &&
      (!exists(files.ranges) || !ReadCosts(files.costs).ok()))
    return refuse(files.costs, " goes with it, and now holds something else");
  for (const char* ending : {".csv", ".json", ".pb", ".binpb", ".proto"}) {
    const std::string other = beside(ending);
    if (exists(files.ranges) && exists(other) && !Replaces(schedule, other) &&
        ReadSchedule(other).ok()) {
      return refuse(other, " would lose its layer ranges");
    }
  }
  return files;
}

}  // namespace pipeloom::cli

#include "cli/sources.h"

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/plan_io.h"
#include "pipeloom/schedules/generate.h"
#include "support/json.h"

namespace pipeloom::cli {

Validation ValidateSource(const std::string& source,
                          const ValidateOptions& options) {
  if (IsScheduleFile(source)) return ValidateFile(source, options);
  const absl::StatusOr<Schedule> schedule = LoadSchedule(source);
  Validation result = schedule.ok() ? Validate(*schedule, options)
                                    : Unreadable(source, schedule.status());
  result.source = source;
  result.file = FileOfSource(source);
  result.queues = options.queues;
  return result;
}

bool IsAnotherKindOfFile(const std::string& path) {
  if (IsStream(path)) return false;
  const absl::StatusOr<std::string> bytes = ReadFile(path);
  if (!bytes.ok()) return false;
  if (ParsePlan(*bytes).ok()) return true;
  const absl::StatusOr<nlohmann::json> json = ParseJson(*bytes);
  return json.ok() && json->is_object() && !json->contains("rows") &&
         !json->contains("placement") &&
         json->value("format", nlohmann::json()) != "pipeloom.schedule";
}

Validation ValidateAnyFile(const std::string& path,
                           const ValidateOptions& options) {
  if (IsScheduleFile(path) || FileOfSource(path) != path)
    return ValidateSource(path, options);
  const ExpectedSize& expect = options.expect;
  std::optional<Validation> first;
  for (const int usual : {4, 2, 3, 6, 8, 16}) {
    const int ranks = expect.ranks > 0 ? expect.ranks : usual;
    Validation result = ValidateSource(
        absl::StrCat(path, ":p=", ranks, ",m=",
                     expect.microbatches > 0 ? expect.microbatches : 4 * ranks,
                     expect.stages_per_rank > 0
                         ? absl::StrCat(",v=", expect.stages_per_rank)
                         : ""),
        options);
    if (result.verdict != Verdict::kUnchecked) return result;
    if (!first) first = std::move(result);
  }
  return first.value();
}

}  // namespace pipeloom::cli

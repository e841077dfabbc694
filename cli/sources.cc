#include "cli/sources.h"

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "cli/baseline.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/plan_io.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/lowering/validate_plan.h"
#include "pipeloom/schedules/generate.h"
#include "support/json.h"

namespace pipeloom::cli {

namespace {

Validation ValidateScheduleOrPlan(std::string bytes, const std::string& name,
                                  const ValidateOptions& options) {
  if (!IsStoredPlan(bytes))
    return ValidateBytes(std::move(bytes), name, options);
  const absl::StatusOr<Plan> plan = ParsePlan(bytes);
  return plan.ok() ? ValidatePlan(*plan, options)
                   : Unreadable(name, plan.status());
}

}  // namespace

absl::StatusOr<Validation> ValidateSource(const std::string& source,
                                          ValidateOptions options,
                                          const std::string& baseline) {
  const std::string file = FileOfSource(source);
  const std::string name = source == "-" ? DisplayName(source) : source;
  absl::StatusOr<std::string> bytes;
  absl::StatusOr<Schedule> schedule;
  const bool is_file = IsScheduleFile(source);
  if (is_file) {
    bytes = ReadFile(source);
  } else {
    schedule = LoadSchedule(source);
  }
  const absl::Status loaded = is_file ? bytes.status() : schedule.status();
  if (!baseline.empty() && loaded.ok() && !file.empty()) {
    PIPELOOM_ASSIGN_OR_RETURN(options.baseline, ReadBaseline(baseline, source));
  }
  // A named schedule has no history, but its split has.
  if (options.baseline_model && schedule.ok() && file.empty())
    options.baseline = {baseline, *schedule};
  Validation result =
      !loaded.ok() ? Unreadable(name, loaded)
      : is_file    ? ValidateScheduleOrPlan(*std::move(bytes), name, options)
                   : Validate(*schedule, options);
  result.source = name;
  result.file = file == "-" ? "" : file;
  result.queues = options.queues;
  return result;
}

bool IsAnotherKindOfFile(const std::string& path) {
  if (IsStream(path)) return false;
  const absl::StatusOr<std::string> bytes = ReadFile(path);
  if (!bytes.ok()) return false;
  if (IsStoredPlan(*bytes)) return false;
  const absl::StatusOr<nlohmann::json> json = ParseJson(*bytes);
  return json.ok() && json->is_object() && !json->contains("rows") &&
         !json->contains("placement") &&
         json->value("format", nlohmann::json()) != "pipeloom.schedule";
}

absl::StatusOr<Validation> ValidateAnyFile(const std::string& path,
                                           const ValidateOptions& options,
                                           const std::string& baseline) {
  if (IsScheduleFile(path) || FileOfSource(path) != path)
    return ValidateSource(path, options, baseline);
  const ExpectedSize& expect = options.expect;
  std::optional<Validation> first;
  for (const int usual : {4, 2, 3, 6, 8, 16}) {
    const int ranks = expect.ranks > 0 ? expect.ranks : usual;
    const std::string source = absl::StrCat(
        path, ":p=", ranks,
        ",m=", expect.microbatches > 0 ? expect.microbatches : 4 * ranks,
        expect.stages_per_rank > 0 ? absl::StrCat(",v=", expect.stages_per_rank)
                                   : "");
    PIPELOOM_ASSIGN_OR_RETURN(Validation result,
                              ValidateSource(source, options, baseline));
    if (result.verdict != Verdict::kUnchecked) return result;
    if (!first) first = std::move(result);
  }
  return first.value();
}

}  // namespace pipeloom::cli

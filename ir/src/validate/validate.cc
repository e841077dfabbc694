#include "pipeloom/ir/validate.h"

#include <algorithm>
#include <cmath>
#include <ostream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "ir/src/formats/schedule_file.h"
#include "ir/src/validate/locate.h"
#include "ir/src/validate/policies.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/report.h"
#include "pipeloom/ir/verifier.h"
#include "support/text.h"

namespace pipeloom {
namespace {

Validation Refused(std::string_view source, DiagnosticCode code,
                   const absl::Status& why) {
  std::string message(why.message());
  std::ranges::replace(message, '\n', ' ');
  Validation result{.source = std::string(source)};
  result.findings.push_back(
      {.diagnostic = {.code = code, .message = Printable(message)}});
  return result;
}

void Finish(DiagnosticList errors, const std::vector<Diagnostic>& remarks,
            const Schedule& schedule, const ScheduleFile* file,
            Validation& result) {
  std::vector<Diagnostic> all = std::move(errors.kept());
  all.insert(all.end(), remarks.begin(), remarks.end());
  result.findings = validation::Locate(std::move(all), schedule, file);
  result.omitted = errors.omitted();
}

Validation Check(const Schedule& schedule, const ScheduleFile* file,
                 std::string_view source, ValidateOptions options) {
  if (const absl::Status status = CheckOptions(options); !status.ok())
    return Refused(source, DiagnosticCode::kExpectation, status);
  Validation result{.source = std::string(source),
                    .queues = options.queues,
                    .ranks = schedule.num_ranks(),
                    .stages = schedule.num_stages(),
                    .microbatches = schedule.num_microbatches,
                    .actions = CountActions(schedule),
                    .has_messages = HasMessages(schedule),
                    .forward_only = !HasBackward(schedule)};

  auto [errors, safe_under] =
      FindFaults(schedule, {options.queues, options.max_diagnostics});
  result.safe_under = safe_under;
  std::vector<Diagnostic> remarks;
  if (file != nullptr) remarks = file->warnings;
  const bool sound = errors.empty();
  // In a faulty schedule, the number of stages may be the fault.
  const absl::StatusOr<Costs> of_stages =
      options.model ? StageCosts(*options.model, schedule) : options.costs;
  absl::Status costs = of_stages.status();
  if (costs.ok()) {
    options.costs = *of_stages;
    costs = CheckCosts(options.costs, schedule.num_stages());
  }
  const bool has_costs = costs.ok();
  if (!sound) costs = absl::OkStatus();
  if (!costs.ok()) {
    errors.Add([&] {
      return Diagnostic{.code = DiagnosticCode::kCosts,
                        .message = std::string(costs.message())};
    });
  }
  validation::CheckExpectations(schedule, options.expect, errors);
  if (has_costs && (options.figures || options.max_memory ||
                    options.max_bubble || options.baseline)) {
    absl::StatusOr<Timeline> timeline =
        Simulate(schedule, options.costs, options.queues);
    if (timeline.ok()) result.figures = *timeline;
  }
  if (result.figures)
    validation::CheckBudgets(schedule, *result.figures, options, errors);
  if (options.baseline) {
    result.comparison = validation::CheckBaseline(
        schedule, sound && result.figures ? &*result.figures : nullptr, options,
        errors, remarks);
  }
  if (options.runtime == Runtime::kPyTorch) {
    if (file != nullptr) validation::CheckPyTorchFile(*file, errors);
    validation::CheckPyTorchSchedule(schedule, errors);
  }
  // The reader's notes only serve to explain errors.
  if (errors.empty()) {
    std::erase_if(remarks, [](const Diagnostic& remark) {
      return remark.severity == Severity::kNote &&
             remark.code != DiagnosticCode::kBaseline;
    });
  }
  if (result.forward_only && result.actions > 0) {
    remarks.push_back({.code = DiagnosticCode::kForwardOnly,
                       .severity = Severity::kNote,
                       .message = "the schedule is forward-only: it has no "
                                  "backward, so it trains nothing"});
  }
  result.verdict = !costs.ok()      ? Verdict::kUnchecked
                   : errors.empty() ? Verdict::kValid
                                    : Verdict::kInvalid;
  Finish(std::move(errors), remarks, schedule, file, result);
  return result;
}

}  // namespace

absl::Status CheckOptions(const ValidateOptions& options) {
  if (options.max_memory &&
      !(std::isfinite(*options.max_memory) && *options.max_memory >= 0)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the memory budget is %g; it must be a finite number, 0 or more",
        *options.max_memory));
  }
  if (options.max_bubble &&
      !(*options.max_bubble >= 0 && *options.max_bubble <= 1)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the bubble budget is %g; it is a share from 0 to 1, such as 0.25 or "
        "25%%",
        *options.max_bubble));
  }
  for (const double share : {options.max_slowdown, options.max_memory_growth}) {
    if (std::isfinite(share) && share >= 0) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "a tolerance is %g; it is a share of 0 or more, such as 0.02 or 2%%",
        share));
  }
  const ExpectedSize& expect = options.expect;
  if (expect.ranks < 0 || expect.microbatches < 0 || expect.stages_per_rank < 0)
    return absl::InvalidArgumentError("an expected size is negative");
  return absl::OkStatus();
}

Validation Validate(const Schedule& schedule, const ValidateOptions& options) {
  return Check(schedule, nullptr,
               schedule.name.empty() ? "schedule" : schedule.name, options);
}

Validation ValidateBytes(std::string bytes, std::string_view source,
                         const ValidateOptions& options) {
  ScheduleFile file =
      ParseScheduleFile(std::move(bytes), options.max_diagnostics);
  if (file.errors.empty()) return Check(file.schedule, &file, source, options);
  Validation result{.source = std::string(source), .queues = options.queues};
  Finish(std::move(file.errors), {}, file.schedule, &file, result);
  return result;
}

Validation ValidateFile(std::string_view path, const ValidateOptions& options) {
  const std::string_view source = path == "-" ? "<stdin>" : path;
  absl::StatusOr<std::string> bytes = ReadFile(path);
  Validation result = bytes.ok()
                          ? ValidateBytes(*std::move(bytes), source, options)
                          : Unreadable(source, bytes.status());
  if (path != "-") result.file = path;
  result.queues = options.queues;
  return result;
}

Validation Unreadable(std::string_view source, const absl::Status& why) {
  return Refused(source,
                 absl::IsResourceExhausted(why) ? DiagnosticCode::kLimit
                                                : DiagnosticCode::kUnreadable,
                 why);
}

std::ostream& operator<<(std::ostream& out, const Validation& validation) {
  return out << FormatReport({&validation, 1});
}

}  // namespace pipeloom

#include "cli/common.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "pipeloom/ir/costs_io.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/plan_io.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/lowering/validate_plan.h"
#include "pipeloom/schedules/generate.h"
#include "support/strings.h"

namespace pipeloom::cli {
namespace {

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

std::string RefuseEmpty(const std::string& name) {
  return name.empty() ? "the name is empty" : "";
}

std::string RefuseOddNumber(const std::string& text) {
  const bool octal = text.size() > 1 && text.front() == '0' &&
                     text.find_first_not_of("0123456789") == std::string::npos;
  if (text.empty()) return "the value is empty";
  return octal ? "write the number without a leading zero" : "";
}

void CostsFlag::AddTo(CLI::App& app) {
  app.add_option("--costs", path_, kCostsHelp)
      ->type_name("FILE")
      ->check(RefuseEmpty);
}

absl::StatusOr<Costs> CostsFlag::Load() const {
  if (path_.empty()) return Costs{};
  return ReadCosts(path_);
}

void RanksFlag::AddTo(CLI::App& app) {
  app.add_option_function<std::string>(
         "--ranks,--rank", [this](const std::string& text) { text_ = text; },
         "Show only these, such as 0,4-7")
      ->type_name("LIST")
      ->check(RefuseOddNumber);
}

absl::StatusOr<Selection> RanksFlag::Parse() const {
  if (!text_) return Selection{};
  absl::StatusOr<Selection> selection = ParseSelection(*text_);
  if (!selection.ok()) return WithPlace("--ranks", selection.status());
  return selection;
}

void Output::AddFormatTo(CLI::App& app, std::vector<std::string> formats) {
  formats_ = std::move(formats);
  app.add_option("--format", format_, "The default is " + formats_.front())
      ->type_name("FORMAT")
      ->check(CLI::IsMember(formats_));
}

void Output::AddFileTo(CLI::App& app) {
  app.add_option("-o,--output", path_,
                 "Replace this file, in the format that its ending names")
      ->type_name("FILE")
      ->check(RefuseEmpty);
}

absl::StatusOr<std::string> Output::Format() const {
  if (!format_.empty()) return format_;
  if (!to_file()) return formats_.front();
  absl::StatusOr<std::string> format =
      FormatOfEnding(path_, formats_, "--format");
  if (!format.ok() && IsStream(path_) && CheckOutputs({path_}).ok())
    return formats_.front();
  return format;
}

absl::Status Output::Check(const std::vector<std::string>& inputs,
                           const std::string& other) const {
  std::vector<std::string> files = inputs;
  for (const std::string& input : inputs) files.push_back(FileOfSource(input));
  return CheckOutputs({path(), other}, files);
}

bool Output::color() const {
  return !to_file() && isatty(STDOUT_FILENO) != 0 &&
         Environment("NO_COLOR").empty() && Environment("TERM") != "dumb";
}

int Output::width() const {
  int columns = 0;
  if (absl::SimpleAtoi(Environment("COLUMNS"), &columns) && columns > 0)
    return columns;
  winsize size{};
  if (!to_file() && ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 &&
      size.ws_col > 0) {
    return size.ws_col;
  }
  return 100;
}

int Output::height() const {
  winsize size{};
  if (to_file() || ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0) return 0;
  int lines = 0;
  return absl::SimpleAtoi(Environment("LINES"), &lines) && lines > 0
             ? lines
             : size.ws_row;
}

absl::Status Output::Write(std::string_view result) const {
  return WriteFile(path(), result);
}

absl::StatusOr<Schedule> LoadAndWarn(const std::string& source) {
  std::vector<std::string> warnings;
  absl::StatusOr<Schedule> schedule = LoadSchedule(source, &warnings);
  for (const std::string& warning : warnings) Warn(warning);
  return schedule;
}

absl::StatusOr<Input> LoadInput(const std::string& source) {
  if (!IsScheduleFile(source)) return LoadSchedule(source);
  PIPELOOM_ASSIGN_OR_RETURN(std::string bytes, ReadFile(source));
  return ParseInput(std::move(bytes), DisplayName(source));
}

absl::StatusOr<Input> ParseInput(std::string bytes, const std::string& name) {
  if (IsStoredPlan(bytes)) {
    absl::StatusOr<Plan> plan = ParsePlan(bytes);
    if (!plan.ok()) return WithPlace(name, plan.status());
    if (plan->name.empty()) plan->name = name;
    return plan;
  }
  std::vector<std::string> warnings;
  absl::StatusOr<Schedule> schedule =
      ParseSchedule(std::move(bytes), name, &warnings);
  for (const std::string& warning : warnings) Warn(warning);
  return schedule;
}

absl::StatusOr<Schedule> LoadScheduleOrPlan(const std::string& source) {
  return ToSchedule(LoadInput(source));
}

absl::StatusOr<Schedule> ToSchedule(absl::StatusOr<Input> input) {
  PIPELOOM_RETURN_IF_ERROR(input.status());
  if (const Plan* plan = std::get_if<Plan>(&*input)) return ScheduleOf(*plan);
  return std::get<Schedule>(*std::move(input));
}

absl::StatusOr<std::string> KeepRemarks(const std::string& path,
                                        const std::string& bytes) {
  PIPELOOM_ASSIGN_OR_RETURN(std::string old, ReadFile(path));
  absl::StatusOr<std::string> kept = RewriteSchedule(std::move(old), bytes);
  if (!kept.ok()) return WithPlace("cannot write " + path, kept.status());
  return kept;
}

void Warn(const std::string& message) {
  std::cerr << "pipeloom: warning: " << message << "\n";
}

void ReportError(const absl::Status& error) {
  std::cerr << "pipeloom: error: " << error.message() << "\n";
}

Exit Refuse(const std::string& source, const absl::Status& error) {
  ReportError(WithPlace(DisplayName(source), error));
  return absl::IsFailedPrecondition(error) ? Exit::kNegative : Exit::kBadInput;
}

void WarnIfInvalid(const std::string& source, const Schedule& schedule,
                   Queues queues) {
  const Faults faults = FindFaults(schedule, {queues, 1, /*advise=*/false});
  if (faults.errors.empty()) return;
  const std::string message = ToString(faults.errors.kept().front());
  Warn(absl::StrCat(DisplayName(source),
                    " is invalid: ", message.substr(0, message.find('\n'))));
}

}  // namespace pipeloom::cli

#include "pipeloom/viz/diff.h"

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "cli/commands.h"
#include "cli/common.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/viz/print.h"
#include "support/text.h"

namespace pipeloom::cli {
namespace {

struct DiffFlags {
  std::vector<std::string> arguments;
  bool comms = false;
  bool git = false;
  int max_changes = PrintDiffOptions().max_changes;
  CostsFlag costs;
  Output output;
};

absl::StatusOr<Exit> Compare(Schedule before, Schedule after,
                             const Costs& costs, const DiffFlags& flags,
                             const std::string& heading = "") {
  PrintDiffOptions options{.color = flags.output.color(),
                           .max_changes = flags.max_changes};
  PIPELOOM_ASSIGN_OR_RETURN(const std::string format, flags.output.Format());
  PIPELOOM_ASSIGN_OR_RETURN(options.format, ParseOutputFormat(format));
  PIPELOOM_ASSIGN_OR_RETURN(
      const ScheduleDiff diff,
      DiffSchedules(std::move(before), std::move(after), {flags.comms, costs}));
  PIPELOOM_ASSIGN_OR_RETURN(const std::string result, PrintDiff(diff, options));
  PIPELOOM_RETURN_IF_ERROR(flags.output.Write(heading + result));
  return diff.equal ? Exit::kSuccess : Exit::kNegative;
}

// Git passes: path, old file, hash, mode, new file, hash, mode; after a rename
// also the new path and a note; and for a file with conflicts the path alone.
bool LooksLikeGit(const std::vector<std::string>& arguments) {
  const auto is_mode = [](const std::string& text) {
    return text.find_first_not_of(".01234567") == std::string::npos;
  };
  return arguments.size() >= 7 && arguments.size() <= 9 &&
         is_mode(arguments[3]) && is_mode(arguments[6]);
}

absl::Status CompareForGit(const Costs& costs, const DiffFlags& flags) {
  const std::vector<std::string>& arguments = flags.arguments;
  if (arguments.size() == 1) return absl::AbortedError("it has conflicts");
  const auto read = [&](int file, const std::string& name) {
    std::vector<std::string> warnings;
    absl::StatusOr<Schedule> schedule =
        ReadSchedule(arguments[file], &warnings);
    for (const std::string& warning : warnings) Warn(warning);
    if (schedule.ok()) schedule->name = name;
    return schedule;
  };
  const std::string& path = arguments[0];
  const std::string& new_path = arguments.size() > 7 ? arguments[7] : path;
  if (arguments[4] == "/dev/null")
    return flags.output.Write(
        absl::StrCat("deleted a/", Printable(path), "\n"));
  PIPELOOM_ASSIGN_OR_RETURN(Schedule after, read(4, "b/" + new_path));
  if (arguments[1] == "/dev/null") {
    after.name = "added " + after.name;
    PIPELOOM_ASSIGN_OR_RETURN(
        const std::string picture,
        PrintSchedule(after,
                      {.comms = flags.comms,
                       .costs = costs,
                       .text = {flags.output.width(), flags.output.color()}}));
    return flags.output.Write(picture);
  }
  PIPELOOM_ASSIGN_OR_RETURN(Schedule before, read(1, "a/" + path));
  const std::string heading =
      absl::StrCat("diff --pipeloom ", Printable(before.name), " ",
                   Printable(after.name), "\n");
  return Compare(std::move(before), std::move(after), costs, flags, heading)
      .status();
}

absl::StatusOr<Exit> Diff(const DiffFlags& flags) {
  const std::vector<std::string>& arguments = flags.arguments;
  std::vector<std::string> inputs = arguments;
  inputs.push_back(flags.costs.path());
  PIPELOOM_RETURN_IF_ERROR(flags.output.Check(inputs));
  PIPELOOM_ASSIGN_OR_RETURN(const Costs costs, flags.costs.Load());
  if (LooksLikeGit(arguments) || (flags.git && arguments.size() == 1)) {
    // Git gives up on all other files at any status but 0.
    if (const absl::Status status = CompareForGit(costs, flags); !status.ok()) {
      PIPELOOM_RETURN_IF_ERROR(flags.output.Write(
          absl::StrCat("cannot compare ", Printable(arguments[0]), ": ",
                       status.message(), "\n")));
    }
    return Exit::kSuccess;
  }
  if (arguments.size() != 2) {
    return absl::InvalidArgumentError(
        absl::StrCat("diff takes two schedules, not ", arguments.size()));
  }
  if (arguments[0] == "-" && arguments[1] == "-")
    return absl::InvalidArgumentError(
        "only one schedule can be standard input");
  PIPELOOM_ASSIGN_OR_RETURN(Schedule before, LoadAndWarn(arguments[0]));
  PIPELOOM_ASSIGN_OR_RETURN(Schedule after, LoadAndWarn(arguments[1]));
  before.name = DisplayName(arguments[0]);
  after.name = DisplayName(arguments[1]);
  return Compare(std::move(before), std::move(after), costs, flags);
}

}  // namespace

Command AddDiff(CLI::App& parent) {
  const auto flags = std::make_shared<DiffFlags>();
  CLI::App& app = *parent.add_subcommand(
      "diff", "Show what changed between two schedules, and what it costs");
  app.add_option("SCHEDULE", flags->arguments, kScheduleHelp)->required();
  app.add_flag(
      "--comms", flags->comms,
      "Place the messages of a schedule that has none, to compare them");
  flags->costs.AddTo(app);
  flags->output.AddFormatTo(app, {"text", "json", "html"});
  flags->output.AddFileTo(app);
  app.add_option("--max-changes", flags->max_changes,
                 "List this many changes and count the rest; 0 lists all")
      ->capture_default_str()
      ->check(RefuseOddNumber)
      ->check(CLI::NonNegativeNumber);
  app.add_flag("--git", flags->git,
               "Act as git's diff driver: pipeloom diff --git --");
  return {&app, [flags] { return Diff(*flags); }};
}

}  // namespace pipeloom::cli

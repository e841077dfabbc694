#include "pipeloom/viz/diff.h"

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/strings/str_cat.h"
#include "cli/commands.h"
#include "cli/common.h"
#include "cli/git.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/viz/diff_plans.h"
#include "pipeloom/viz/print.h"
#include "support/strings.h"
#include "support/subsequence.h"
#include "support/text.h"

namespace pipeloom::cli {
namespace {

struct DiffFlags {
  std::vector<std::string> arguments;
  bool comms = false;
  bool no_comms = false;
  bool git = false;
  RanksFlag ranks;
  int max_changes = PrintDiffOptions().max_changes;
  CostsFlag costs;
  Output output;
};

struct Report {
  std::string text;
  bool equal = false;
};

void Rename(Input& input, const std::string& name) {
  std::visit([&](auto& value) { value.name = name; }, input);
}

absl::StatusOr<Report> Compare(Input before, Input after,
                               const DiffOptions& options,
                               const DiffFlags& flags) {
  PrintDiffOptions printing{.color = flags.output.color(),
                            .max_changes = flags.max_changes};
  PIPELOOM_ASSIGN_OR_RETURN(const std::string format, flags.output.Format());
  PIPELOOM_ASSIGN_OR_RETURN(printing.format, ParseOutputFormat(format));
  const auto report = [&](const auto& diff) -> absl::StatusOr<Report> {
    PIPELOOM_RETURN_IF_ERROR(diff.status());
    PIPELOOM_ASSIGN_OR_RETURN(std::string text, PrintDiff(*diff, printing));
    return Report{std::move(text), diff->equal};
  };
  if (before.index() != after.index()) {
    return absl::InvalidArgumentError(
        "one is a Plan and the other a schedule; `pipeloom lower` makes a Plan "
        "of the "
        "schedule, and `pipeloom print --format csv` a schedule of the Plan");
  }
  if (const Plan* plan = std::get_if<Plan>(&before))
    return report(DiffPlans(*plan, std::get<Plan>(after), options));
  return report(DiffSchedules(std::get<Schedule>(std::move(before)),
                              std::get<Schedule>(std::move(after)), options));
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

std::string CompareRemarks(const std::string& before, const std::string& after,
                           bool color) {
  const std::vector<std::string> was = RemarksOf(before),
                                 now = RemarksOf(after);
  std::string text;
  for (const auto [from, to] : CompareLines(was, now)) {
    if (from >= 0)
      text += Styled("  - " + Printable(was[from]), "31", color) + "\n";
    if (to >= 0)
      text += Styled("  + " + Printable(now[to]), "32", color) + "\n";
  }
  return text.empty() ? "" : Styled("comments", "1", color) + "\n" + text;
}

// `a` and `b` are what to call the two files.
absl::StatusOr<std::string> CompareForGit(const std::string& a,
                                          const std::string& b,
                                          const DiffOptions& options,
                                          const DiffFlags& flags) {
  const std::string &old_file = flags.arguments[1],
                    &new_file = flags.arguments[4];
  PIPELOOM_ASSIGN_OR_RETURN(const std::string old_bytes, ReadFile(old_file));
  PIPELOOM_ASSIGN_OR_RETURN(const std::string new_bytes, ReadFile(new_file));
  const bool color = flags.output.color();
  std::optional<Input> before, after;
  if (old_file != "/dev/null") {
    PIPELOOM_ASSIGN_OR_RETURN(before, ParseInput(old_bytes, Printable(a)));
    Rename(*before, a);
  }
  if (new_file == "/dev/null")
    return absl::StrCat("deleted ", Printable(a), "\n");
  PIPELOOM_ASSIGN_OR_RETURN(after, ParseInput(new_bytes, Printable(b)));
  const bool of_plans = std::holds_alternative<Plan>(*after);
  const std::string remarks =
      of_plans ? "" : CompareRemarks(old_bytes, new_bytes, color);
  if (!before) {
    Rename(*after, "added " + b);
    PIPELOOM_ASSIGN_OR_RETURN(const Schedule schedule, ToSchedule(*after));
    PIPELOOM_ASSIGN_OR_RETURN(
        const std::string picture,
        PrintSchedule(flags.no_comms ? WithoutMessages(schedule) : schedule,
                      {.comms = flags.comms,
                       .costs = options.costs,
                       .text = {flags.output.width(), color}}));
    return picture + remarks;
  }
  Rename(*after, b);
  PIPELOOM_ASSIGN_OR_RETURN(
      const Report report,
      Compare(*std::move(before), *std::move(after), options, flags));
  return absl::StrCat("diff --pipeloom ", Printable(a), " ", Printable(b), "\n",
                      report.text, remarks);
}

// Git's own diff, under the files' real names.
std::string CompareAsText(const std::string& a, const std::string& b,
                          const DiffFlags& flags) {
  const absl::StatusOr<GitResult> diff =
      RunGit(".", {"diff", "--no-index", "--no-ext-diff", "--no-textconv",
                   flags.output.color() ? "--color=always" : "--color=never",
                   "--", flags.arguments[1], flags.arguments[4]});
  if (!diff.ok()) return absl::StrCat(diff.status().message(), "\n");
  if (diff->status > 1) return diff->complaint + "\n";
  const std::string& text = diff->output;
  const size_t target = text.find("+++ ");
  if (target == std::string::npos)
    return text.find("Binary files") == std::string::npos
               ? ""
               : "the binary files differ\n";
  return absl::StrCat("--- ", Printable(a), "\n+++ ", Printable(b),
                      text.substr(text.find('\n', target)));
}

// Git gives up on all other files at any status but 0, so nothing here fails.
std::string DriveForGit(const DiffOptions& options, const DiffFlags& flags) {
  const std::vector<std::string>& arguments = flags.arguments;
  const std::string refusal = "cannot compare " + Printable(arguments[0]);
  if (arguments.size() == 1) return refusal + ": it has conflicts\n";
  const std::string a = "a/" + arguments[0],
                    b = "b/" + arguments[arguments.size() > 7 ? 7 : 0];
  const absl::StatusOr<std::string> report =
      CompareForGit(a, b, options, flags);
  const std::string &was = arguments[3], &now = arguments[6];
  const std::string mode =
      was == now || was == "." || now == "."
          ? ""
          : absl::StrCat("old mode ", was, "\nnew mode ", now, "\n");
  if (report.ok()) return *report + mode;
  return absl::StrCat(refusal, " as a schedule: ", report.status().message(),
                      "\n", mode, CompareAsText(a, b, flags));
}

absl::StatusOr<Exit> Diff(const DiffFlags& flags) {
  const std::vector<std::string>& arguments = flags.arguments;
  std::vector<std::string> inputs = arguments;
  inputs.push_back(flags.costs.path());
  PIPELOOM_RETURN_IF_ERROR(flags.output.Check(inputs));
  DiffOptions options{.comms = flags.comms, .no_comms = flags.no_comms};
  PIPELOOM_ASSIGN_OR_RETURN(options.costs, flags.costs.Load());
  PIPELOOM_ASSIGN_OR_RETURN(options.ranks, flags.ranks.Parse());
  if (LooksLikeGit(arguments) || (flags.git && arguments.size() == 1)) {
    PIPELOOM_RETURN_IF_ERROR(flags.output.Write(DriveForGit(options, flags)));
    return Exit::kSuccess;
  }
  if (arguments.size() != 2) {
    return absl::InvalidArgumentError(
        absl::StrCat("diff takes two schedules, not ", arguments.size()));
  }
  if (arguments[0] == "-" && arguments[1] == "-")
    return absl::InvalidArgumentError(
        "only one schedule can be standard input");
  PIPELOOM_ASSIGN_OR_RETURN(Input before, LoadInput(arguments[0]));
  PIPELOOM_ASSIGN_OR_RETURN(Input after, LoadInput(arguments[1]));
  Rename(before, DisplayName(arguments[0]));
  Rename(after, DisplayName(arguments[1]));
  PIPELOOM_ASSIGN_OR_RETURN(
      const Report report,
      Compare(std::move(before), std::move(after), options, flags));
  PIPELOOM_RETURN_IF_ERROR(flags.output.Write(report.text));
  return report.equal ? Exit::kSuccess : Exit::kNegative;
}

}  // namespace

Command AddDiff(CLI::App& parent) {
  const auto flags = std::make_shared<DiffFlags>();
  CLI::App& app = *parent.add_subcommand(
      "diff",
      "Show what changed between two schedules or Plans, and what it costs");
  app.add_option("SCHEDULE", flags->arguments, kScheduleHelp)->required();
  app.add_flag(
      "--comms", flags->comms,
      "Place the messages of a schedule that has none, to compare them");
  app.add_flag("--no-comms", flags->no_comms, "Leave the messages out")
      ->excludes("--comms");
  flags->ranks.AddTo(app);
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

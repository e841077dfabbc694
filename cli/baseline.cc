#include "cli/baseline.h"

#include <filesystem>
#include <system_error>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "cli/git.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/plan_io.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/lowering/validate_plan.h"
#include "pipeloom/schedules/generate.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom::cli {
namespace {

namespace fs = std::filesystem;

constexpr int kMostLinks = 16;

std::string FirstLine(const std::string& text) {
  return text.substr(0, text.find('\n'));
}

absl::StatusOr<std::string> AskGit(const std::string& folder,
                                   const std::vector<std::string>& arguments) {
  PIPELOOM_ASSIGN_OR_RETURN(GitResult result, RunGit(folder, arguments));
  if (result.status != 0)
    return absl::UnavailableError("git failed: " + result.complaint);
  return std::move(result.output);
}

// `path` is from `folder`. Follows the links that the tree holds.
absl::StatusOr<std::string> ReadFromTree(const std::string& folder,
                                         const std::string& tree,
                                         fs::path path) {
  for (int links = 0; links < kMostLinks; ++links) {
    PIPELOOM_ASSIGN_OR_RETURN(
        const std::string entry,
        AskGit(folder, {"ls-tree", "-z", tree, "--", path.string()}));
    // The mode, the type and the object.
    const std::vector<std::string> fields =
        absl::StrSplit(entry, absl::ByAnyChar(" \t"));
    if (fields.size() < 3 || fields[1] != "blob") break;
    PIPELOOM_ASSIGN_OR_RETURN(std::string bytes,
                              AskGit(folder, {"cat-file", "blob", fields[2]}));
    if (fields[0] != "120000") return bytes;
    path = (path.parent_path() / bytes).lexically_normal();
  }
  return absl::NotFoundError("it is new");
}

absl::StatusOr<Schedule> ParseOld(const std::string& source,
                                  std::string bytes) {
  if (!IsScheduleFile(source))
    return GenerateFromPattern(source, std::move(bytes));
  if (!IsStoredPlan(bytes)) return ParseSchedule(bytes);
  PIPELOOM_ASSIGN_OR_RETURN(const Plan plan, ParsePlan(bytes));
  return ScheduleOf(plan);
}

}  // namespace

absl::StatusOr<std::string> BaselineReader::Resolve(const std::string& folder) {
  if (trees_.contains(folder)) return trees_[folder];
  // Git would read a leading dash as an option, and what follows a colon as a
  // path.
  const bool may_be_revision =
      !name_.starts_with('-') && name_.find(':') == std::string::npos;
  const absl::StatusOr<GitResult> found =
      RunGit(folder, {"rev-parse", "--verify", "--quiet",
                      may_be_revision ? name_ + "^{tree}" : "^{tree}"});
  if (found.ok() && found->status == 0)
    return trees_[folder] = FirstLine(found->output);
  std::error_code ignored;
  if (fs::is_directory(name_, ignored)) return trees_[folder] = "";
  const std::string start =
      absl::StrCat("there is no folder ", Quoted(name_), ", and ");
  if (!found.ok()) return WithPlace(start + "no revision", found.status());
  PIPELOOM_ASSIGN_OR_RETURN(
      const GitResult shallow,
      RunGit(folder, {"rev-parse", "--is-shallow-repository"}));
  if (shallow.status != 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        start, Quoted(folder), " is in no git repository that can be read (",
        shallow.complaint, ")"));
  }
  return absl::InvalidArgumentError(
      absl::StrCat(start, FirstLine(shallow.output) == "true"
                              ? "this shallow clone lacks such a revision; "
                                "fetch it, as with `git fetch "
                                "--unshallow`, or check out with fetch-depth: 0"
                              : "git knows no such revision"));
}

absl::StatusOr<std::string> BaselineReader::ReadOld(const std::string& file) {
  const fs::path path(file);
  const std::string folder =
      path.has_parent_path() ? path.parent_path().string() : ".";
  PIPELOOM_ASSIGN_OR_RETURN(const std::string tree, Resolve(folder));
  if (!tree.empty()) return ReadFromTree(folder, tree, path.filename());
  std::error_code error;
  const fs::path inside = fs::absolute(path, error)
                              .lexically_normal()
                              .lexically_relative(fs::current_path(error));
  if (inside.empty() || *inside.begin() == "..") {
    return absl::InvalidArgumentError(absl::StrCat(
        Quoted(file), " is outside the current folder, so it has no place in ",
        Quoted(name_)));
  }
  return ReadFile((name_ / inside).string());
}

absl::StatusOr<Baseline> BaselineReader::Read(const std::string& source) {
  const std::string file = FileOfSource(source);
  if (file == "-") {
    return absl::InvalidArgumentError(
        "--baseline: standard input has no path to look up");
  }
  absl::StatusOr<std::string> bytes = ReadOld(file);
  if (absl::IsNotFound(bytes.status())) return Baseline{name_, bytes.status()};
  if (!bytes.ok()) return WithPlace("--baseline", bytes.status());
  absl::StatusOr<Schedule> schedule = ParseOld(source, *std::move(bytes));
  if (!schedule.ok())
    schedule = absl::InvalidArgumentError(schedule.status().message());
  return Baseline{name_, std::move(schedule)};
}

}  // namespace pipeloom::cli

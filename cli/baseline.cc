#include "cli/baseline.h"

#include <filesystem>
#include <system_error>
#include <utility>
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

// A file's place in a repository.
struct Place {
  fs::path top;
  fs::path path;
};

absl::StatusOr<std::string> AskLine(const fs::path& folder, const char* which) {
  PIPELOOM_ASSIGN_OR_RETURN(const std::string line,
                            AskGit(folder, {"rev-parse", which}));
  return line.substr(0, line.empty() ? 0 : line.size() - 1);
}

// In the current folder's repository, if the file is in that or in one of its
// submodules: links and submodules on the way may have led elsewhere before.
absl::StatusOr<Place> FindPlace(const fs::path& file) {
  std::error_code error;
  const fs::path whole = fs::absolute(file, error);
  PIPELOOM_ASSIGN_OR_RETURN(const fs::path own,
                            AskLine(whole.parent_path(), "--show-toplevel"));
  const fs::path here = AskLine(".", "--show-toplevel").value_or("");
  const fs::path inside = whole.lexically_normal().lexically_relative(here);
  for (fs::path top = own;
       !top.empty() && !inside.empty() && *inside.begin() != "..";
       top = AskLine(top, "--show-superproject-working-tree").value_or("")) {
    if (top == here && fs::equivalent(here / inside, whole, error))
      return Place{here, inside};
  }
  return Place{own,
               (fs::canonical(whole.parent_path(), error) / whole.filename())
                   .lexically_relative(own)};
}

// Follows the links and the submodules that `tree` holds.
absl::StatusOr<std::string> ReadFromTree(const Place& place,
                                         const std::string& tree,
                                         int links = 0) {
  fs::path repository = place.top, walked;
  std::string object = tree;
  for (auto part = place.path.begin(); part != place.path.end(); ++part) {
    if (part->empty() || *part == ".") continue;
    if (*part == ".." || part->is_absolute() || links > kMostLinks)
      return absl::OutOfRangeError("its link led out of the repository");
    const absl::StatusOr<std::string> entry = AskGit(
        repository, {"ls-tree", "--full-tree", "-z", object, "--", *part});
    if (!entry.ok())
      return WithPlace("in " + Printable(repository.string()), entry.status());
    // The mode, the type and the object.
    const std::vector<std::string> fields =
        absl::StrSplit(*entry, absl::ByAnyChar(" \t"));
    if (fields.size() < 3) break;
    object = fields[2];
    if (fields[1] == "blob") {
      PIPELOOM_ASSIGN_OR_RETURN(
          std::string bytes, AskGit(repository, {"cat-file", "blob", object}));
      if (fields[0] != "120000" && std::next(part) == place.path.end())
        return bytes;
      if (fields[0] != "120000") break;
      walked /= bytes;
      while (++part != place.path.end()) walked /= *part;
      return ReadFromTree({place.top, walked.lexically_normal()}, tree,
                          links + 1);
    }
    walked /= *part;
    if (fields[1] == "commit") repository = place.top / walked;
  }
  return absl::NotFoundError("it is new");
}

absl::StatusOr<std::string> ReadFromFolder(const std::string& folder,
                                           const std::string& file) {
  std::error_code error;
  const fs::path inside = fs::absolute(file, error)
                              .lexically_normal()
                              .lexically_relative(fs::current_path(error));
  if (inside.empty() || *inside.begin() == "..") {
    return absl::InvalidArgumentError(absl::StrCat(
        Quoted(file), " is outside the current folder, so it has no place in ",
        Quoted(folder)));
  }
  return ReadFile((folder / inside).string());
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

absl::StatusOr<std::string> ReadOld(const std::string& name,
                                    const std::string& file) {
  const absl::StatusOr<Place> place = FindPlace(file);
  // Git would read a leading dash as an option, and what follows a colon as a
  // path.
  if (place.ok() && !name.starts_with('-') &&
      name.find(':') == std::string::npos) {
    const absl::StatusOr<std::string> tree = AskGit(
        place->top, {"rev-parse", "--verify", "--quiet", name + "^{tree}"});
    if (tree.ok()) return ReadFromTree(*place, FirstLine(*tree));
  }
  if (std::error_code ignored; fs::is_directory(name, ignored))
    return ReadFromFolder(name, file);
  const std::string start =
      absl::StrCat("there is no folder ", Quoted(name), ", and ");
  if (!place.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(
        start, Quoted(file), " is in no git repository that can be read (",
        place.status().message(), ")"));
  }
  return absl::InvalidArgumentError(absl::StrCat(
      start,
      AskLine(place->top, "--is-shallow-repository").value_or("") == "true"
          ? "this shallow clone lacks such a revision; fetch it, as with `git "
            "fetch "
            "--unshallow`, or check out with fetch-depth: 0"
          : "git knows no such revision"));
}

absl::StatusOr<Baseline> ReadBaseline(const std::string& name,
                                      const std::string& source) {
  const std::string file = FileOfSource(source);
  if (file == "-") {
    return absl::InvalidArgumentError(
        "--baseline: standard input has no path to look up");
  }
  absl::StatusOr<std::string> bytes = ReadOld(name, file);
  if (absl::IsNotFound(bytes.status()) || absl::IsOutOfRange(bytes.status()))
    return Baseline{name, bytes.status()};
  if (!bytes.ok()) return WithPlace("--baseline", bytes.status());
  absl::StatusOr<Schedule> schedule = ParseOld(source, *std::move(bytes));
  if (!schedule.ok())
    schedule = absl::InvalidArgumentError(schedule.status().message());
  return Baseline{name, std::move(schedule)};
}

}  // namespace pipeloom::cli

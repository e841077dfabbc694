// What the subcommands share: common flags, and where their results go.

#ifndef PIPELOOM_CLI_COMMON_H_
#define PIPELOOM_CLI_COMMON_H_

#include <CLI/CLI.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cli/commands.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/plan.h"
#include "pipeloom/ir/queues.h"
#include "pipeloom/ir/schedule.h"
#include "pipeloom/viz/options.h"

namespace pipeloom::cli {

inline constexpr char kScheduleHelp[] =
    "A file, - for standard input, or "
    "NAME:p=RANKS,m=MICROBATCHES[,v=STAGES_PER_RANK][,g=GROUP]";

inline constexpr char kCostsHelp[] =
    "A JSON file of times and memory per action";

// An empty name is most often an unset shell variable, not a wish for defaults.
std::string RefuseEmpty(const std::string& name);

// The check for every flag that takes a number. CLI11 would take an empty value
// for zero, and "010" for eight.
std::string RefuseOddNumber(const std::string& text);

// The flag --costs FILE. It must stay in place once added.
class CostsFlag {
 public:
  void AddTo(CLI::App& app);
  // The file's costs, or the defaults if the flag was not given.
  absl::StatusOr<Costs> Load() const;
  // Empty if the flag was not given.
  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

// The flag --ranks LIST. It must stay in place once added.
class RanksFlag {
 public:
  void AddTo(CLI::App& app);
  absl::StatusOr<Selection> Parse() const;

 private:
  std::optional<std::string> text_;
};

// The flags --format and -o, and the stream or file that they stand for. It
// must stay in place once added.
class Output {
 public:
  // Adds --format. The first of `formats` is the default.
  void AddFormatTo(CLI::App& app, std::vector<std::string> formats);
  // Adds -o.
  void AddFileTo(CLI::App& app);

  // What --format says, or else the ending of -o's file, or else the default.
  // Returns InvalidArgument for an ending that names none of the formats.
  absl::StatusOr<std::string> Format() const;

  // Before any work: whether -o can be written, and is none of `inputs`, which
  // are files or schedules. The same goes for an `other` output.
  absl::Status Check(const std::vector<std::string>& inputs,
                     const std::string& other = "") const;

  bool to_file() const { return path() != "-"; }
  std::string path() const { return path_.empty() ? "-" : path_; }
  bool has_format() const { return !format_.empty(); }
  // Whether the result goes to a terminal and NO_COLOR is not set.
  bool color() const;
  // The columns that text may fill: $COLUMNS, or the terminal's, or 100.
  int width() const;
  // A terminal's lines, which $LINES may give. Zero for anything else.
  int height() const;

  // Replaces -o's file atomically, or writes to standard output. A write that
  // falls short, as on a full disk, is an error.
  absl::Status Write(std::string_view result) const;

 private:
  std::vector<std::string> formats_;
  std::string format_;
  std::string path_;
};

// LoadSchedule(), with its warnings on standard error.
absl::StatusOr<Schedule> LoadAndWarn(const std::string& source);

// The same where a stored Plan will do too. It takes the name of its file if it
// has none.
using Input = std::variant<Schedule, Plan>;
absl::StatusOr<Input> LoadInput(const std::string& source);
absl::StatusOr<Input> ParseInput(std::string bytes, const std::string& name);

// A Plan stands for its schedule, and fails as in ScheduleOf().
absl::StatusOr<Schedule> LoadScheduleOrPlan(const std::string& source);
absl::StatusOr<Schedule> ToSchedule(absl::StatusOr<Input> input);

// What to write in place of the schedule file `path`, to keep its comments.
absl::StatusOr<std::string> KeepRemarks(const std::string& path,
                                        const std::string& bytes);

// These write to standard error.
void Warn(const std::string& message);
void ReportError(const absl::Status& error);

// Reports why the schedule from `source` was refused. FailedPrecondition stands
// for an invalid schedule, and gives kNegative; any other code gives kBadInput.
Exit Refuse(const std::string& source, const absl::Status& error);

// For a command that does its work on an invalid schedule too.
void WarnIfInvalid(const std::string& source, const Schedule& schedule,
                   Queues queues = Queues::kRank);

}  // namespace pipeloom::cli

#endif  // PIPELOOM_CLI_COMMON_H_

// What the subcommands share: common flags, and where their results go.

#ifndef PIPELOOM_CLI_COMMON_H_
#define PIPELOOM_CLI_COMMON_H_

#include <CLI/CLI.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cli/commands.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom::cli {

inline constexpr char kScheduleHelp[] =
    "A file, - for standard input, or "
    "NAME:p=RANKS,m=MICROBATCHES[,v=STAGES_PER_RANK]";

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
  // are files or schedules.
  absl::Status Check(const std::vector<std::string>& inputs) const;

  bool to_file() const { return path() != "-"; }
  std::string path() const { return path_.empty() ? "-" : path_; }
  bool has_format() const { return !format_.empty(); }
  // Whether the result goes to a terminal and NO_COLOR is not set.
  bool color() const;
  // The columns that text may fill: $COLUMNS, or the terminal's, or 100.
  int width() const;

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

// These write to standard error.
void Warn(const std::string& message);
void ReportError(const absl::Status& error);

// Reports why the schedule from `source` was refused. FailedPrecondition stands
// for an invalid schedule, and gives kNegative; any other code gives kBadInput.
Exit Refuse(const std::string& source, const absl::Status& error);

// For a command that did its work although `verdict` may say "invalid".
void WarnIfInvalid(const std::string& source, const absl::Status& verdict);

}  // namespace pipeloom::cli

#endif  // PIPELOOM_CLI_COMMON_H_

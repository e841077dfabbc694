// All of `pipeloom validate` as one call: reads a schedule, verifies it, holds
// it to a team's expectations and budgets, and places each finding in the file.
//
//   const Validation result = ValidateFile("prod.csv", {.max_memory = 8});
//   EXPECT_TRUE(result.valid()) << result;

#ifndef PIPELOOM_IR_VALIDATE_H_
#define PIPELOOM_IR_VALIDATE_H_

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeloom/ir/changes.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/diagnostic.h"
#include "pipeloom/ir/layers.h"
#include "pipeloom/ir/queues.h"
#include "pipeloom/ir/schedule.h"
#include "pipeloom/ir/simulator.h"

namespace pipeloom {

enum class Runtime {
  kPipeloom,
  // Also refuse what torch.distributed.pipelining 2.14 rejects or misreads.
  kPyTorch,
};

// Zero stands for any number.
struct ExpectedSize {
  int ranks = 0;
  int microbatches = 0;
  int stages_per_rank = 0;
};

// An earlier version of a schedule, to hold its step and memory against.
struct Baseline {
  // Where it is from, such as a revision.
  std::string name;
  // NotFound if there is none, and the schedule is new.
  absl::StatusOr<Schedule> schedule;
};

struct ValidateOptions {
  Queues queues = Queues::kRank;
  Runtime runtime = Runtime::kPipeloom;
  ExpectedSize expect;
  // For the budgets.
  Costs costs;
  // The most that any rank may hold, in the unit of `costs`.
  std::optional<double> max_memory;
  // The largest Timeline::bubble, from 0 to 1.
  std::optional<double> max_bubble;
  // The most errors to list; the rest are counted.
  int max_diagnostics = kDefaultMaxDiagnostics;
  // Both versions run one model, which `costs` describe for the new one. The
  // tolerances are shares: 0.05 allows 5% more.
  std::optional<Baseline> baseline;
  double max_slowdown = 0;
  double max_memory_growth = 0;
  // Simulate even if no budget and no baseline needs it.
  bool figures = true;
  // If there is one, its stages' costs take the place of `costs`.
  std::optional<LayeredModel> model;
  // The same layers as the baseline split them, where that was another way.
  std::optional<LayeredModel> baseline_model;
};

// Returns InvalidArgument for a budget or an expectation that makes no sense.
// Validation does this too, and then checks nothing.
absl::Status CheckOptions(const ValidateOptions& options);

// Where something is, as far as that is known.
struct Location {
  ActionRef ref;
  // The action there, or empty.
  std::string action;
  // From 1, in characters; 0 if the schedule did not come from text.
  int line = 0;
  int column = 0;
  // The place among its neighbours, or empty. The place itself is `width`
  // characters, after the first `indent`.
  std::string excerpt;
  int indent = 0;
  int width = 0;
};

// A diagnostic with its places looked up.
struct LocatedDiagnostic {
  Diagnostic diagnostic;
  Location location;
  // One for each of `diagnostic.notes`, and one for each step of its cycle.
  std::vector<Location> notes;
  std::vector<Location> cycle;
};

enum class Verdict {
  kValid,
  kInvalid,
  // The input cannot be read or parsed, or the options do not fit it.
  kUnchecked,
};

// What holding a schedule against its baseline showed.
struct Comparison {
  struct Edit {
    // Such as "rank 0: moved 0F2 from after 0F1 to after 0B1".
    std::string text;
    ChangeCost cost;
  };

  std::string baseline;
  bool is_new = false;
  // Absent if it is new, or either version is at fault.
  std::optional<Figures> figures;
  int64_t changes = 0;
  // The costliest few, worst first.
  std::vector<Edit> edits;
};

struct Validation {
  // The file, or the schedule's name.
  std::string source;
  // The file that it was read or generated from, if any.
  std::string file;
  Verdict verdict = Verdict::kUnchecked;
  // Errors first, then warnings and notes.
  std::vector<LocatedDiagnostic> findings;
  // The errors past ValidateOptions::max_diagnostics.
  int64_t omitted = 0;
  Queues queues = Queues::kRank;
  // See Faults::safe_under in verifier.h.
  std::optional<Queues> safe_under;

  // Zero for input that cannot be parsed.
  int ranks = 0;
  int stages = 0;
  int microbatches = 0;
  int64_t actions = 0;
  bool has_messages = false;
  bool forward_only = false;
  bool is_plan = false;
  // Absent if its compute cannot run.
  std::optional<Figures> figures;
  std::optional<Comparison> comparison;

  bool valid() const { return verdict == Verdict::kValid; }
};

// None of these fails: whatever goes wrong is a finding.
Validation Validate(const Schedule& schedule,
                    const ValidateOptions& options = {});
// `bytes` are a schedule in any format, and `source` is what to call them.
Validation ValidateBytes(std::string bytes, std::string_view source,
                         const ValidateOptions& options = {});
// "-" is standard input.
Validation ValidateFile(std::string_view path,
                        const ValidateOptions& options = {});

// The result for a `source` that could not be loaded, for use in a report.
Validation Unreadable(std::string_view source, const absl::Status& why);

// Prints the report in ReportFormat::kText; see report.h.
std::ostream& operator<<(std::ostream& out, const Validation& validation);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_VALIDATE_H_

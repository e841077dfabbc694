// Finds out from a job's flight records why it hung or failed.

#ifndef PIPELOOM_FLIGHT_DIAGNOSE_H_
#define PIPELOOM_FLIGHT_DIAGNOSE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "flight/flight_record.h"
#include "pipeloom/ir/action.h"

namespace pipeloom {

enum class FindingKind {
  // The job runs, or has ended, with no sign of a fault.
  kHealthy,
  // A rank entered an action and never left it.
  kStuck,
  // A rank gets through its work, but keeps the others waiting.
  kSlow,
  // A process has gone, or has fallen silent.
  kDead,
  // A process exists, or came back, but none of its threads ran.
  kFrozen,
  // A rank is waited for while it is outside Step(), or has left the job.
  kOutside,
  // A stage, a hook or the transport failed on a rank.
  kError,
  // Ranks differ in their Plans, settings, shapes or dtypes.
  kMismatch,
  // Both ends posted a transfer that never finished. They are the culprits.
  kLink,
  // Ranks wait for each other in a circle.
  kDeadlock,
  // The records do not show the cause.
  kUnknown,
};

// "healthy", "stuck", ...
std::string ToString(FindingKind kind);

// All ranks here are global ranks.
struct Finding {
  FindingKind kind = FindingKind::kUnknown;
  std::vector<int> culprits;
  // Those that may be at fault, where the records cannot tell.
  std::vector<int> candidates;
  // Where it happened, if that was at an action.
  std::optional<Action> action;
  int64_t step = 0;
  std::string explanation;
};

// Where a rank was when the trouble first showed, and what became of it.
struct RankSummary {
  int global_rank = 0;
  int pipeline = 0;
  std::string host;
  int64_t pid = 0;
  std::vector<int> waits_for;
  std::string state;
};

struct Diagnosis {
  int attempt = 0;
  // One for each set of pipelines that talk to each other.
  std::vector<Finding> findings;
  std::vector<RankSummary> ranks;
  // What could not be seen.
  std::vector<std::string> notes;
  // What else in the folder is not healthy: other attempts' findings, and
  // records that cannot be read.
  std::vector<std::string> other_faults;

  // Those of all findings.
  std::vector<int> culprits() const;
  std::vector<int> candidates() const;
  std::string explanation() const;
  bool healthy() const;
};

// Looks at the ranks as they were at the first failure, or else at the end of
// the records, and follows their waits to the root. The hosts' clocks must
// agree to within about half a second.
//
// It is about the folder's attempt, unless that shows no fault and an earlier
// executor of the same processes does.
Diagnosis Diagnose(const FlightFolder& folder);

std::string DiagnosisToText(const Diagnosis& diagnosis);
// {"culprits", "candidates", "explanation", "attempt", "findings", "ranks",
// "notes", "other_faults", "healthy"}
std::string DiagnosisToJson(const Diagnosis& diagnosis);

}  // namespace pipeloom

#endif  // PIPELOOM_FLIGHT_DIAGNOSE_H_

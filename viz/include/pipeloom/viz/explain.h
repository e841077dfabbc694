// Says why a schedule is as slow and as large as it is.

#ifndef PIPELOOM_VIZ_EXPLAIN_H_
#define PIPELOOM_VIZ_EXPLAIN_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/analysis.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/moves.h"
#include "pipeloom/ir/schedule.h"
#include "pipeloom/viz/options.h"

namespace pipeloom {

struct ExplainOptions {
  Costs costs;
  // Whose idle time and memory to report.
  Selection ranks;
};

struct Explanation {
  Schedule schedule;
  Costs costs;
  Analysis analysis;
  std::vector<int> ranks;
  // The longest of those ranks, longest first.
  std::vector<Gap> gaps;
  // The tuner's bounds on the step of any order on this placement: within this
  // peak memory, and with any. Absent for a schedule that it does not take.
  std::optional<double> bound;
  std::optional<double> bound_with_any_memory;
  // An edit that was seen to shorten the step, if one was found.
  std::optional<Advice> advice;
};

// Returns FailedPrecondition if the compute cannot run, and InvalidArgument if
// `options` do not fit the schedule.
absl::StatusOr<Explanation> Explain(Schedule schedule,
                                    const ExplainOptions& options = {});

// As one screen of text, which shows some of many ranks.
std::string ExplanationAsText(const Explanation& explanation,
                              const TextStyle& style = {});
// As {"results": [...]}, with all of each.
std::string ExplanationsAsJson(const std::vector<Explanation>& explanations);

}  // namespace pipeloom

#endif  // PIPELOOM_VIZ_EXPLAIN_H_

// Compares two schedules, and reports the difference.

#ifndef PIPELOOM_VIZ_DIFF_H_
#define PIPELOOM_VIZ_DIFF_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeloom/ir/changes.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/schedule.h"
#include "pipeloom/viz/options.h"
#include "pipeloom/viz/print_figures.h"

namespace pipeloom {

struct DiffOptions {
  // Messages are compared if both schedules hold them. This places them in a
  // schedule that holds none, so that they always are.
  bool comms = false;
  Costs costs;
  // Leave the messages of both out of the changes. They are still timed.
  bool no_comms = false;
  // List the changes on these ranks alone.
  Selection ranks;
};

struct ScheduleDiff {
  struct Side {
    // As it was compared, which is what the changes point into.
    Schedule schedule;
    // Whether its messages were left out.
    bool messages_dropped = false;
    // Why it is invalid, under Queues::kRank.
    absl::Status verdict;
    // Absent if its compute cannot run.
    std::optional<Figures> figures;
    // Those of its own stages.
    Costs costs;
  };

  Side before;
  Side after;
  // Names play no part in this.
  bool equal = false;
  // The stages that both have, but on different ranks.
  std::vector<int> relocated_stages;
  // With their costs, worst first.
  std::vector<Change> changes;
  // The changes that DiffOptions::ranks left out.
  size_t on_other_ranks = 0;
};

// The schedules need not be valid, and run one model, as StagesOfModel() says.
// Returns InvalidArgument if the costs fit neither.
absl::StatusOr<ScheduleDiff> DiffSchedules(Schedule before, Schedule after,
                                           const DiffOptions& options = {});

struct PrintDiffOptions {
  // Text, JSON or HTML.
  OutputFormat format = OutputFormat::kText;
  bool color = false;
  // Text and HTML list this many changes and count the rest; 0 lists them all.
  // JSON always lists them all.
  int max_changes = 200;
};

// Returns InvalidArgument for another format.
absl::StatusOr<std::string> PrintDiff(const ScheduleDiff& diff,
                                      const PrintDiffOptions& options = {});

}  // namespace pipeloom

#endif  // PIPELOOM_VIZ_DIFF_H_

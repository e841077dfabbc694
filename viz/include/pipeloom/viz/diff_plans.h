// Compares two Plans step by step, whatever their events, slots, queues and
// collectives are numbered.

#ifndef PIPELOOM_VIZ_DIFF_PLANS_H_
#define PIPELOOM_VIZ_DIFF_PLANS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/plan.h"
#include "pipeloom/viz/diff.h"

namespace pipeloom {

struct PlanDiff {
  // A step that moved has both indices; one that came or went has kNone for
  // the other.
  struct Step {
    int rank = 0;
    int before = kNone;
    int after = kNone;
    // Such as "comm waits for compute after hold 0SEND_F0".
    std::string text;
  };

  std::string before;
  std::string after;
  bool equal = false;
  // What changed besides the steps, and why either Plan is unsafe.
  std::vector<std::string> layout;
  std::vector<std::string> faults;
  std::vector<Step> steps;
};

// The Plans need not be sound. Of `options`, `ranks` and `no_comms` count; the
// latter compares only the compute.
absl::StatusOr<PlanDiff> DiffPlans(const Plan& before, const Plan& after,
                                   const DiffOptions& options = {});

// As text or JSON. Returns InvalidArgument for another format.
absl::StatusOr<std::string> PrintDiff(const PlanDiff& diff,
                                      const PrintDiffOptions& options = {});

}  // namespace pipeloom

#endif  // PIPELOOM_VIZ_DIFF_PLANS_H_

// Times an executor's own steps, for a Plan that fits them.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_COST_METER_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_COST_METER_H_

#include "absl/status/statusor.h"
#include "executor/src/observers/span_log.h"
#include "executor/src/run/streams.h"
#include "pipeloom/executor/hooks.h"
#include "pipeloom/executor/options.h"
#include "pipeloom/ir/costs.h"

namespace pipeloom::internal {

class CostMeter {
 public:
  explicit CostMeter(Hooks& hooks)
      : log_(
            hooks, [this](const HookEvent&) { return timing_; },
            /*details=*/false) {}

  // Says whether the call that begins is a typical step, and so to be timed.
  void BeginCall(bool typical) {
    timing_ = typical;
    steps_ += typical ? 1 : 0;
  }
  int steps() const { return steps_; }
  bool has_enough() const { return steps_ == kSteps; }

  // The same costs on every rank of the pipeline and of the groups coupled to
  // it, all of which call this with their devices idle. Coupled pipelines run
  // at the pace of the slowest, so each time is the longest of theirs.
  absl::StatusOr<Costs> Pool(int num_stages, const ExecutorOptions& options,
                             Streams& streams) const;

 private:
  // The fewest whose median ignores one that was disturbed.
  static constexpr int kSteps = 3;

  bool timing_ = false;
  int steps_ = 0;
  SpanLog log_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_COST_METER_H_

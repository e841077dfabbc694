// Refuses a stage whose rows act on each other, if we have split their batch.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_ROW_GUARD_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_ROW_GUARD_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "executor/src/operators/census.h"
#include "executor/src/operators/operator_tap.h"
#include "executor/src/rows/draw_watch.h"
#include "executor/src/rows/effect_watch.h"
#include "executor/src/rows/leftovers.h"
#include "executor/src/rows/row_watch.h"
#include "executor/src/rows/split_tables.h"
#include "executor/src/rows/stage_trial.h"
#include "executor/src/rows/weight_edits.h"
#include "executor/src/run/call.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {

// How many nodes a forward has made, and how many writes to buffers.
using Footprint = std::pair<uint64_t, int64_t>;

// For one stage's training or evaluation. It watches the first call, and later
// ones where the stage may have taken another path.
class RowGuard {
 public:
  // While they last, a forward's operators are seen.
  struct Taps {
    // The first three go on through the loss.
    void EndStage() {
      effects.reset();
      rows.reset();
      census.reset();
    }

    std::optional<OperatorTap<DrawWatch>> draws;
    std::optional<OperatorTap<Leftovers>> leftovers;
    std::optional<OperatorTap<SplitTables>> tables;
    std::optional<Census::Scope> census;
    std::optional<OperatorTap<RowWatch>> rows;
    std::optional<EffectWatch::Scope> effects;
  };

  RowGuard(const Stage& stage, const ExecutorOptions& options, Audit& audit,
           Leftovers& leftovers)
      : stage_(stage),
        options_(options),
        audit_(audit),
        leftovers_(leftovers) {}

  // Before each forward. `marks` came with the `inputs` from earlier stages,
  // but for an added loss at their end.
  void Begin(const Call& call, const StageContext& context,
             const Tensors& inputs, const RowMarks& marks, Taps& taps);
  // `is_novel` says that no earlier forward has had that footprint.
  absl::Status End(absl::Span<const at::Tensor> outputs, Footprint footprint,
                   bool is_novel);
  void EndCall();

  // That has seen the latest forward, or null.
  RowWatch* watch() {
    return call_->is_watching ? &call_->watch.value() : nullptr;
  }
  // Whether Try() is to follow the latest forward.
  bool wants_trial() const { return trial_.has_value(); }
  absl::Status Try(const StageContext& context);
  // After the loss.
  absl::Status CheckResults(const Tensors& results);

  // Whether it knew where the rows are in each output that has a graph.
  bool has_sight() const { return has_sight_; }
  // For the outputs.
  RowMarks marks() const;

 private:
  struct InCall {
    std::optional<RowWatch> watch;
    // Of the latest forward.
    EffectWatch effects;
    bool is_watching = false;
    Tensors counters;
    WeightEdits edits;
    DrawWatch draws;
    // Of the latest forward, if it has one row.
    std::optional<SplitTables> tables;
    bool has_begun = false;
    int watched = 0;
    // Those of the first forward that made each, with its outputs' depth.
    std::map<std::string, std::pair<std::vector<double>, int>> choices;
  };

  void Watch(const Call& call, const StageContext& context,
             const Tensors& inputs, const RowMarks& marks, Taps& taps);
  bool AwaitsVariety() const {
    return reads_.awaits_variety() || inputs_await_variety_;
  }
  void ShowCounters();
  void ConfirmTrial(Footprint footprint);
  absl::Status CompareChoices(int depth);

  const Stage& stage_;
  const ExecutorOptions& options_;
  Audit& audit_;
  Leftovers& leftovers_;
  std::unique_ptr<InCall> call_ = std::make_unique<InCall>();
  // Of each call's first forward, and of all that are watched.
  Census census_;
  size_t kinds_ = 0;
  bool is_first_call_ = true;
  bool watches_always_ = false;
  RowReadHistory reads_;
  bool inputs_await_variety_ = false;
  bool has_sight_ = false;
  // The forwards that are still to be watched after a novel one.
  int wanted_ = 0;
  // As they were when it last watched, and in the latest trial, which sees
  // more.
  RowMarks marks_;
  RowMarks tried_marks_;

  std::optional<StageTrial> trial_;
  // A digest of the latest forward's, which an earlier stage's trial improves.
  size_t input_marks_ = 0;
  // With the number of kinds of operators so far.
  absl::flat_hash_set<std::tuple<Footprint, size_t, size_t>> tried_;
  // The forwards that could not have been repeated.
  int with_effects_ = 0;
  bool may_try_ = true;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_ROW_GUARD_H_

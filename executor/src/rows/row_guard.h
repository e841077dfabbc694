// Refuses a stage whose rows act on each other, if we have split their batch.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_ROW_GUARD_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_ROW_GUARD_H_

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "executor/src/operators/operator_tap.h"
#include "executor/src/rows/row_watch.h"
#include "executor/src/run/call.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {

// For one stage's training or evaluation. It watches the first call, and later
// ones where the stage may have taken another path.
class RowGuard {
 public:
  explicit RowGuard(const std::function<std::string()>& locate)
      : locate_(locate) {}

  // Before each forward. `marks` came with the `inputs` from earlier stages.
  void Begin(const Call& call, int microbatch, const Tensors& inputs,
             const RowMarks& marks);
  // Until its end, a forward's operators are seen.
  void Tap(std::optional<OperatorTap<RowWatch>>& tap);
  // `is_novel` says that no earlier forward has made such a graph, or such
  // writes to buffers.
  absl::Status End(absl::Span<const at::Tensor> outputs, const Tensors& weights,
                   bool is_novel);
  void EndCall();

  // For the outputs, as they were when it last watched.
  const RowMarks& marks() const { return marks_; }

 private:
  void SeedBatch(const Call& call, int microbatch);
  absl::Status CompareChoices(int depth);

  const std::function<std::string()>& locate_;
  std::optional<RowWatch> watch_;
  bool is_watching_ = false;
  bool is_first_call_ = true;
  bool watches_always_ = false;
  // The forwards that are still to be watched after a novel one.
  int wanted_ = 0;
  // Those of this call's first forward that made each, with its outputs' depth.
  std::map<std::string, std::pair<std::vector<double>, int>> choices_;
  RowMarks marks_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_ROW_GUARD_H_

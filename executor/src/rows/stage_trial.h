// Tries a stage on a microbatch behind other rows, and alone. That shows what
// its operators do not: what the host makes of the number of rows, what a
// compiled or fused kernel does, and what takes two rows to happen.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_STAGE_TRIAL_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_STAGE_TRIAL_H_

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "executor/src/rows/calm.h"
#include "executor/src/rows/row_watch.h"
#include "executor/src/rows/understudy.h"
#include "executor/src/run/call.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {

class StageTrial {
 public:
  // Before the real forward, which may edit its `inputs`. `marks` came with
  // them. Empty if there is no telling where other rows would go.
  static std::optional<StageTrial> Of(const Call& call, int microbatch,
                                      const Tensors& inputs,
                                      const RowMarks& marks, bool is_first);

  // Returns the outputs' marks, or none if the stage takes no more rows. It
  // waits for the device, to compare their values.
  absl::StatusOr<RowMarks> Run(
      Understudy& stage, const StageContext& context,
      const std::function<std::string()>& locate) const;

  // Masks the first position, since a stage may skip its mask for one row, and
  // later batches may be padded.
  void PadLoneRow();

 private:
  struct Operand {
    // A copy, with the rows of `other` to go before its own.
    at::Tensor Make(bool is_joined, RowWatch& watch) const;

    at::Tensor own;
    // Undefined if it has no rows.
    at::Tensor other;
    RowNote note;
  };

  // An output of the joined run. Logits are too large to keep.
  struct Joined {
    std::vector<int64_t> sizes;
    RowNote note;
    // By a dimension that may be the rows: of the microbatch's own.
    std::map<int64_t, at::Tensor> samples;
  };

  static Operand OfBatch(const at::Tensor& own, const at::Tensor& other);
  std::optional<Understudy::Result> RunOnce(Understudy& stage,
                                            StageContext context,
                                            bool is_joined, RowWatch& watch,
                                            Calm& calm) const;
  Joined Keep(const at::Tensor& output, const RowWatch& watch) const;
  std::optional<int64_t> RowDim(const Joined& joined,
                                const at::Tensor& alone) const;

  int64_t rows_ = 0;
  int64_t joined_rows_ = 0;
  std::vector<Operand> inputs_;
  std::map<std::string, Operand> side_;
};

// The same outside an executor, for a whole model in training. `parts` are two
// microbatches that have `rows` between them, with the larger first.
absl::Status TryModel(Understudy& model, std::vector<Batch> parts, int64_t rows,
                      const std::function<std::string()>& locate);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_STAGE_TRIAL_H_

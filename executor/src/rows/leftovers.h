// Finds a stage or a loss that goes by rows which another stage on its rank has
// left behind for another microbatch, as in a hook's dict. It also tells what
// gradient hooks and the update may find there.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_LEFTOVERS_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_LEFTOVERS_H_

#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "executor/src/operators/operator_call.h"
#include "executor/src/rows/by_memory.h"
#include "executor/src/rows/row_watch.h"
#include "pipeloom/executor/stage.h"

namespace pipeloom::internal {

// It serves the watched forwards of one call, each under an OperatorTap.
class Leftovers {
 public:
  void Begin(const StageContext& context, const Tensors& inputs);
  // After the stage, which `rows` has seen, and any loss.
  absl::Status End(const Tensors& results, const RowWatch& rows,
                   const Tensors& buffers);

  // Whether it holds the rows of another microbatch than that.
  bool IsOfAnother(const at::Tensor& tensor, int microbatch) const;
  // What the forwards have made of rows and kept, other than in a buffer.
  std::vector<c10::Storage> Kept() const;

  static bool LooksInto(const OperatorCall& op) {
    return IsComposite(op.handle());
  }
  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs);

 private:
  struct Origin {
    int stage = 0;
    int microbatch = 0;
  };

  // Of another stage's rows, of another microbatch, that `tensor` is made of.
  std::optional<Origin> StaleOrigin(const at::Tensor& tensor) const;

  Origin now_;
  ByMemory<Origin> left_;
  // False for what the trainer has given or is given, and for buffers.
  ByMemory<bool> kept_;
  // Of the running forward.
  ByMemory<Origin> tainted_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_LEFTOVERS_H_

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

// It serves the watched forwards, each under an OperatorTap.
class Leftovers {
 public:
  void Begin(const StageContext& context, const Tensors& inputs,
             const RowWatch& rows, const Tensors& buffers);
  // After the stage, which `rows` has seen, and any loss.
  absl::Status End(const Tensors& results, const RowWatch& rows,
                   const Tensors& buffers, bool has_collectives);

  // Whether it holds the rows of another microbatch than that.
  bool IsOfAnother(const at::Tensor& tensor, int microbatch) const;
  // What the forwards have made of rows and kept. A buffer counts only if each
  // overwrites it, and then in later calls too.
  std::vector<c10::Storage> Kept() const;
  // The other buffers that they have filled from rows, with no collective.
  std::vector<c10::Storage> Tallies() const;
  void EndCall();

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

  bool IsOfBuffers(const at::Tensor& tensor) const;

  Origin now_;
  ByMemory<Origin> left_;
  // False for what the trainer has given or is given, and for buffers.
  ByMemory<bool> kept_;
  ByMemory<bool> overwritten_;
  ByMemory<bool> tallies_;

  // The rest is of the running forward.
  ByMemory<Origin> tainted_;
  // Which buffers an earlier one has filled from its rows, and what is made of
  // those.
  std::vector<bool> had_rows_;
  ByMemory<bool> of_buffers_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_LEFTOVERS_H_

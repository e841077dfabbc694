// Follows the operators that a forward calls, for what its autograd graph
// cannot show: how an evaluation reduces its loss, and statistics that have no
// gradient.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_OP_WATCH_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_OP_WATCH_H_

#include <ATen/record_function.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "executor/src/loss/loss_graph.h"

namespace pipeloom::internal {

// It sees this thread's operators until Stop(), or until it is destroyed.
class OpWatch {
 public:
  OpWatch();
  ~OpWatch() { Stop(); }
  OpWatch(const OpWatch&) = delete;
  OpWatch& operator=(const OpWatch&) = delete;

  void Stop();

  // After Stop(). Empty unless `loss` is plainly a sum, or a sum of means.
  std::optional<LossShape> ShapeOf(const at::Tensor& loss) const;
  // The latest node that took rows and a statistic over rows with no gradient.
  std::optional<uint64_t> last_statistic() const { return last_statistic_; }

 private:
  struct Op;
  struct Note {
    // It keeps the tensor's address from being used again.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    // It depends on a reduction over rows, or was picked by a mask.
    bool is_statistic = false;
    bool is_selected = false;
    // It is made of positions alone, as a contrastive loss's labels are.
    bool is_positions = false;
    std::optional<LossShape> shape;
  };

  static std::unique_ptr<at::ObserverContext> Enter(
      const at::RecordFunction& call);
  static void Leave(const at::RecordFunction& call,
                    at::ObserverContext* context);

  const Note* Find(const at::Tensor& tensor) const;
  void Record(const Op& op, const at::Tensor& result);
  void RecordNumber(const Op& op);
  std::optional<LossShape> Reduce(const Op& op) const;
  std::optional<LossShape> Combine(const Op& op) const;

  std::optional<at::CallbackHandle> handle_;
  OpWatch* outer_;
  int depth_ = 0;
  absl::flat_hash_map<const void*, Note> notes_;
  std::optional<uint64_t> last_statistic_;
  // The node before which a statistic last became a number of the host's.
  std::optional<uint64_t> last_number_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_OP_WATCH_H_

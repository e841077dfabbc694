// Follows what the trainer's code makes of a weight's gradient. It runs for
// each microbatch, which comes to the same as once for their sum only if it is
// linear.

#ifndef PIPELOOM_EXECUTOR_SRC_GRADIENTS_BEND_WATCH_H_
#define PIPELOOM_EXECUTOR_SRC_GRADIENTS_BEND_WATCH_H_

#include <string>
#include <utility>
#include <vector>

#include "executor/src/operators/operator_call.h"

namespace pipeloom::internal {

class BendWatch {
 public:
  // The gradient that `is_sum` holds earlier microbatches' too.
  explicit BendWatch(bool is_sum = false) : is_sum_(is_sum) {}

  // Takes it for a gradient, unless it comes from one.
  void Follow(const at::Tensor& gradient);
  // Throws if `result` is not linear in those. The message begins with `what`.
  void Check(const at::Tensor& result, const std::string& what) const;

  // The operator by which `result` was first bounded or normalised, if any.
  std::string Clipping(const at::Tensor& result) const;

  static bool LooksInto(const OperatorCall& /*op*/) { return false; }
  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs);

 private:
  // The first operators on the way to a tensor that are not linear, and that
  // scale a sum, if any.
  struct Marks {
    std::string bend;
    std::string scaling;
  };

  // Returns whether `tensor` comes from a gradient.
  bool Gather(const at::Tensor& tensor, Marks& marks) const;

  std::vector<std::pair<at::Tensor, Marks>> derived_;
  bool is_sum_;
  bool has_averaged_ = false;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_GRADIENTS_BEND_WATCH_H_

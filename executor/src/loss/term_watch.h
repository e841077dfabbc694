// Takes a loss apart into the terms that it adds up, so that each mean can be
// weighed by what it divides by.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_TERM_WATCH_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_TERM_WATCH_H_

#include <torch/csrc/autograd/function.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "executor/src/loss/division.h"
#include "executor/src/loss/loss_graph.h"
#include "executor/src/loss/mask_recipe.h"
#include "executor/src/operators/by_tensor.h"
#include "executor/src/operators/operator_call.h"

namespace pipeloom::internal {

struct Term {
  // In float64. Its graph leads into those of its tensors.
  at::Tensor Value(c10::Device device) const;
  // All that scales `number`, in float64.
  at::Tensor Factor(c10::Device device) const;
  // If it `is_for_hooks`, has the backward fail if they change the gradient.
  void KeepHooksFromChanging() const;

  // It is `number`, times `scale` and the `factors`, over the `divisors`.
  at::Tensor number;
  double scale = 1;
  Tensors factors;
  Tensors divisors;
  // Its own in those that are lists, as `torch.stack(terms) * weights` has.
  int64_t place = 0;
  // Rows or weights have been reduced to `number`.
  bool is_reduced = false;
  // A factor says whether a mask is empty, as a branch might have.
  bool is_gated = false;
  // It is 0, and is there so that the hooks on a sum fire, as FSDP2's must.
  bool is_for_hooks = false;

  // The rest is for a mean. Without a mask it goes by its operand's size.
  std::optional<MeanTerm> mean;
  std::optional<MaskRecipe> mask;
  Division division;
  // No other term of the loss has it. It is the same in every microbatch and on
  // every replica.
  std::string name;
};

// An OpWatch shows it the operators. It makes no autograd node, so a forward
// under it has the same graph as any other.
class TermWatch {
 public:
  // What the OpWatch has made of a result.
  struct Reading {
    const std::optional<LossShape>& shape;
    const Division& division;
    // The operator has reduced rows, or divided their sum.
    bool reduces;
    absl::FunctionRef<bool(const at::Tensor&)> is_reduced;
  };

  TermWatch(const MaskWatch& masks, bool training)
      : masks_(masks), training_(training) {}

  void Expect(const OperatorCall& op);
  void See(const OperatorCall& op, const at::Tensor& result,
           const Reading& reading);

  // A loss that it cannot take apart is its own one term.
  std::vector<Term> TermsOf(const at::Tensor& loss) const;

 private:
  // The sum of a tensor's elements.
  struct Sum {
    void Add(Sum other, double scale);

    std::vector<Term> terms;
    // From the tensor itself down to the terms. A backward from those skips
    // these.
    std::vector<torch::autograd::Edge> edges;
  };

  // Null if there is none, or a custom function has made the tensor its own.
  const Sum* Find(const at::Tensor& tensor) const;
  // As it was before `op`.
  std::optional<Sum> SumOf(const OperatorCall& op, const c10::IValue& operand,
                           const Reading& reading) const;
  std::optional<Sum> Combine(const OperatorCall& op, const at::Tensor& result,
                             const Reading& reading) const;
  std::optional<Sum> Stack(const OperatorCall& op,
                           const Reading& reading) const;
  // Whether each of its elements takes one of each operand that has terms.
  bool KeepsPlaces(const OperatorCall& op, const at::Tensor& result) const;
  std::optional<Sum> Scale(const OperatorCall& op, const at::Tensor& result,
                           const Reading& reading) const;
  std::optional<Sum> NewMean(const OperatorCall& op, const at::Tensor& result,
                             const Reading& reading) const;

  const MaskWatch& masks_;
  const bool training_;
  ByTensor<Sum> sums_;
  // What the running operator overwrites, if that is one number.
  at::Tensor edited_;
  std::optional<Sum> edited_sum_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_TERM_WATCH_H_

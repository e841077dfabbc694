#include "executor/src/loss/added_watch.h"

#include <ATen/core/Reduction.h>

#include "executor/src/loss/division.h"
#include "executor/src/run/call.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

bool IsLayer(const OperatorCall& op) {
  return op.Is({"addmm", "bmm", "conv1d", "conv2d", "conv3d", "embedding",
                "layer_norm", "linear", "log_softmax", "matmul", "mm",
                "rms_norm", "softmax"});
}

bool Averages(const OperatorCall& op) {
  return op.Is({"mean"}) || (NumberOf(op["reduction"]) == at::Reduction::Mean &&
                             op["ignore_index"].isNone());
}

}  // namespace

AddedWatch::AddedWatch(const Tensors& inputs, const Batch& batch) {
  ForEachTensor(batch, [&](const at::Tensor& each) {
    if (each.defined()) facts_.Set(each, {.takes_data = true});
  });
  for (const at::Tensor& input : inputs) {
    if (!input.defined()) continue;
    const bool may_train = input.is_floating_point();
    facts_.Set(input, {.takes_weights = may_train,
                       .takes_data = true,
                       .is_behind_layer = may_train,
                       .takes_rows = may_train});
  }
}

AddedWatch::Facts AddedWatch::FactsOf(const at::Tensor& tensor) const {
  const Facts* known = facts_.Find(tensor);
  return known != nullptr ? *known
                          : Facts{.takes_weights = tensor.requires_grad()};
}

AddedWatch::Facts AddedWatch::Follow(const OperatorCall& op,
                                     const at::Tensor& result) const {
  Facts facts;
  if (op.name().ends_with("_like") || op.name().starts_with("new_"))
    return facts;
  bool takes_count = false;
  for (const at::Tensor& tensor : op.tensors()) {
    const Facts earlier = FactsOf(tensor);
    facts.takes_weights |= earlier.takes_weights;
    facts.takes_data |= earlier.takes_data;
    facts.is_behind_layer |= earlier.is_behind_layer;
    facts.takes_rows |= earlier.takes_rows;
    facts.is_uneven |= earlier.is_uneven;
    facts.is_statistic |= earlier.is_statistic;
    facts.is_counted |= earlier.is_counted;
    takes_count |=
        earlier.is_statistic && !earlier.is_behind_layer && tensor.dim() == 0 &&
        (tensor.scalar_type() == at::kBool ||
         (op.Is({"div", "true_divide"}) && !tensor.is_same(op.tensors()[0])));
  }
  if (IsLayer(op)) {
    return {.takes_weights = facts.takes_weights,
            .takes_data = facts.takes_data,
            .is_behind_layer = true,
            .takes_rows =
                facts.takes_rows || (facts.takes_weights && facts.takes_data)};
  }
  if (!result.is_floating_point() || op.Is({"detach"}))
    facts = {.takes_data = facts.takes_data,
             .is_behind_layer = facts.is_behind_layer,
             .is_statistic = facts.is_statistic};
  if (!facts.takes_weights && !facts.takes_rows && !facts.is_counted) {
    facts.is_statistic |=
        op.Joins(0) || (op.Is({"all", "any"}) && result.dim() == 0);
    return facts;
  }
  facts.is_statistic = false;
  facts.is_counted |= takes_count && facts.takes_data;
  if (op.Joins(0) && Averages(op) && !facts.is_uneven) facts.takes_rows = false;
  facts.is_uneven |= facts.takes_rows && (op.Joins(0) || PicksByData(op));
  return facts;
}

void AddedWatch::See(const OperatorCall& op,
                     const std::vector<c10::IValue>& outputs) {
  if (outputs.empty()) return;
  if (op.Is({"is_nonzero"})) {
    const Facts asked = FactsOf(op.tensors()[0]);
    has_guard_ |=
        asked.is_statistic && asked.takes_data && !asked.is_behind_layer;
  }
  if (IsLayer(op) && !op.Is({"log_softmax", "softmax"})) has_guard_ = false;
  for (const at::Tensor& result : op.Results(outputs)) {
    if (!op.Passes(result)) facts_.Set(result, Follow(op, result));
  }
}

bool AddedWatch::Doubts(const at::Tensor& loss) {
  const Facts facts = FactsOf(loss);
  has_judged_ |= facts.takes_data;
  return (facts.takes_rows && !loss.grad_fn()) || facts.is_counted ||
         (has_guard_ && facts.takes_data);
}

}  // namespace pipeloom::internal

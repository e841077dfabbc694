#include "executor/src/loss/branch_watch.h"

#include <ATen/ATen.h>
#include <c10/util/hash.h>

#include <algorithm>

#include "executor/src/run/layout.h"

namespace pipeloom::internal {

void BranchWatch::SeeQuestion(const OperatorCall& op,
                              const c10::IValue& output) {
  const bool picks = output.isTensor() && PicksByData(op);
  if (!picks && !op.Is({"is_nonzero", "item"})) return;
  const bool yes = picks ? output.toTensor().sym_numel().maybe_as_int() != 0
                   : output.isBool() ? output.toBool()
                                     : NumberOf(output) != 0;
  ++questions_;
  if (!picks) roots_.Ask(op.tensors()[0]);
  if (!yes) answers_ = c10::get_hash(answers_, questions_);
  const Facts& facts = FactsOf(op.tensors()[0]);
  if (!facts.threshold) return;
  const auto& [count, bound] = *facts.threshold;
  const auto share = count.item<double>() / bound;
  if (share < 1) share_of_floor_ = std::max(share_of_floor_, share);
}

void BranchWatch::FollowGates(const OperatorCall& op, const at::Tensor& result,
                              Facts& facts) const {
  bool takes_statistic = op.Is({"all", "any"});
  bool takes_verdict = false;
  Tensors terms;
  for (const at::Tensor& tensor : op.tensors()) {
    const Facts& earlier = FactsOf(tensor);
    const OpNote& note = notes_[tensor];
    takes_verdict |= earlier.is_verdict;
    takes_statistic |= note.is_statistic || note.origin;
    if (!earlier.is_verdict && tensor.is_floating_point() &&
        (note.is_statistic || note.origin))
      terms.push_back(tensor);
  }
  facts.is_verdict = result.scalar_type() == at::kBool
                         ? takes_statistic || takes_verdict
                         : takes_verdict && terms.empty() && !takes_statistic;
  facts.is_verdict |= takes_verdict && op.tensors().size() == 1;
  if (!takes_verdict || IsSubclass(result) ||
      !op.Is({"masked_fill", "mul", "where"}))
    return;
  for (const at::Tensor& term : terms)
    facts.drops.push_back(term.detach().nan_to_num(0, 0, 0).ne(0) &
                          result.detach().eq(0));
}

void BranchWatch::Follow(const OperatorCall& op, const at::Tensor& result,
                         bool in_loss) {
  roots_.Follow(op, result);
  if (!in_loss && result.dim() > 0 && !op.Is({"stack"})) return;
  Facts facts = {.path = c10::get_hash(op.name())};
  for (const at::Tensor& tensor : op.tensors()) {
    facts.path = c10::get_hash(facts.path, FactsOf(tensor).path);
    Unite(FactsOf(tensor).drops, facts.drops);
  }
  const std::optional<double> number = NumberOf(op["other"]);
  if (number && !op.tensors().empty()) {
    const at::Tensor& first = op.tensors()[0];
    const std::optional<LossShape>& shape = notes_[first].shape;
    // One that is divided by hand may go on to a second count.
    if (shape && !shape->means.empty() && !shape->means[0].first_divisor)
      facts.path = c10::get_hash(facts.path, *number);
    if (op.Is({"ge", "gt", "le", "lt"}) && notes_.IsSum(first) &&
        !first.requires_grad() && *number > 1)
      facts.threshold.emplace(first, *number);
  }
  if (result.numel() == 1) FollowGates(op, result, facts);
  facts_.Set(result, std::move(facts));
}

std::optional<Branch> BranchWatch::BranchOf(const at::Tensor& loss) const {
  if (questions_ == 0) return std::nullopt;
  return Branch{answers_, PathOf(loss), roots_.AreAllApplied()};
}

}  // namespace pipeloom::internal

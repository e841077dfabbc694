#include "executor/src/loss/host_factors.h"

#include <algorithm>
#include <optional>

#include "executor/src/run/layout.h"

namespace pipeloom::internal {

bool HostFactors::IsOfHost(const OperatorCall& op) const {
  return op.Is({"lift_fresh"}) || !op["fill_value"].isNone() ||
         std::ranges::all_of(op.tensors(), [&](const at::Tensor& each) {
           const OpNote* note = notes_.Find(each);
           return note != nullptr ? note->is_of_host
                                  : each.numel() == 1 && !each.requires_grad();
         });
}

bool HostFactors::TakesUnproven(const OperatorCall& op,
                                const at::Tensor& result) const {
  if (result.numel() != 1) return false;
  const auto is_vouched_for = [&] {
    return vouch_ != nullptr ? (*vouch_)() : constant_factors_;
  };
  const auto is_unproven = [&](std::optional<double> number) {
    return number && Factors{.rows = rows_}.IsUnsure(*number) &&
           !is_vouched_for();
  };
  // Reading it from a device waits no more than its copy to there has.
  if (op.Is({"lift_fresh"})) {
    return !result.is_meta() && !result.is_complex() && !IsSubclass(result) &&
           !is_vouched_for() && is_unproven(ValueOf(result));
  }
  if (const auto number = NumberOf(op["fill_value"]))
    return is_unproven(number);
  const bool divides = op.Is({"div", "true_divide"});
  const bool scales = divides || op.Is({"mul"});
  const std::optional<double> number = NumberOf(op["other"]);
  if (scales && number == 0) return false;
  // The study holds a sum's divisor against the counts.
  if (divides && notes_.IsSum(op.tensors()[0]) &&
      (!number || factors().IsCount(*number)))
    return notes_[op.tensors()[0]].has_unproven_factor;
  // A bound or an epsilon is no factor.
  return std::ranges::any_of(
             op.tensors(),
             [&](const at::Tensor& each) {
               return notes_[each].has_unproven_factor &&
                      (scales || !notes_[each].is_of_host || IsOfHost(op));
             }) ||
         (scales && is_unproven(number));
}

}  // namespace pipeloom::internal

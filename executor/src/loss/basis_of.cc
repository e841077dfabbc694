#include "executor/src/loss/basis_of.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <ranges>
#include <vector>

namespace pipeloom::internal {
namespace {

// Whether a cross entropy counts the batch's `own` labels from the second on.
bool AreShifted(const MeanTerm& term, const at::Tensor& own) {
  const at::Tensor& given = term.labels;
  const auto counted = [&](const at::Tensor& labels) {
    return labels.ge(0).logical_and_(labels.ne(term.ignore_index));
  };
  return given.defined() && own.defined() && own.dim() > 1 &&
         given.numel() % own.size(0) == 0 && given.numel() > own.size(0) &&
         counted(given.reshape({own.size(0), -1}).slice(1, 0, own.size(1) - 1))
             .equal(counted(own.flatten(1).slice(1, 1).to(given.options())));
}

}  // namespace

double DivisorOf(const MeanTerm& term) {
  return term.count * (term.factor.defined() ? term.factor.item<double>() : 1);
}

std::optional<MaskRecipe> MaskOf(const MeanTerm& term, const MaskWatch& masks) {
  if (!term.factor.defined() && !term.over_selection) return std::nullopt;
  // Another's count may be the same by chance.
  if (auto own = masks.CountedIn(term.labels)) return own;
  auto used = masks.Find(
      term.factor.defined() ? term.factor.item<double>() : term.count,
      term.precision);
  // As in `mean / mask.mean()`.
  return used || term.over_labels || term.first_divisor ||
                 !term.factor.defined()
             ? used
             : masks.FindReduced(DivisorOf(term), term.precision);
}

bool HasUnknownCount(const LossShape& shape,
                     const std::optional<MaskWatch>& masks) {
  return std::ranges::any_of(shape.means, [&](const MeanTerm& term) {
    return !term.over_labels &&
           (term.factor.defined() || term.over_selection) &&
           !(masks && MaskOf(term, *masks));
  });
}

Basis BasisLike(const MaskRecipe& mask, const Weigher& weigher,
                const Call& call) {
  if (!mask.is_of_labels) return Basis::kMask;
  std::vector<double> counts;
  for (int index = 0; index < call.active; ++index) {
    const at::Tensor count = mask.Count(call.microbatch(index));
    if (!count.defined()) return Basis::kMask;
    counts.push_back(count.item<double>());
  }
  for (const Basis basis : {Basis::kLabels, Basis::kShiftedLabels}) {
    if (std::ranges::equal(counts, std::views::iota(0, call.active),
                           [&](double count, int index) {
                             return IsNear(count, weigher.count(basis, index),
                                           1e-9);
                           }))
      return basis;
  }
  return Basis::kMask;
}

bool DoubtsNumbers(const LossShape& shape, const Weigher& weigher,
                   int microbatch, const Tensors& outputs) {
  const auto is_count = [&](double number, double precision = 1e-4) {
    return std::ranges::any_of(kLikeliest, [&](Basis basis) {
      return basis != Basis::kSum &&
             IsNear(number, weigher.count(basis, microbatch), precision);
    });
  };
  if (shape.kind == LossShape::Kind::kSum) {
    // A half makes the mean of two.
    const bool halved = std::ranges::count(shape.multipliers, 0.5) > 0;
    return halved && is_count(2);
  }
  // A mean times its count is a sum.
  if (std::ranges::any_of(shape.multipliers, is_count)) return true;
  // So is a sum over a constant.
  return !std::ranges::all_of(shape.means, [&](const MeanTerm& term) {
    if (!term.first_divisor) return true;
    return term.factor.defined()
               ? is_count(term.factor.item<double>(), term.precision) ||
                     is_count(DivisorOf(term), term.precision)
               : is_count(term.count) || is_count(*term.first_divisor) ||
                     (!outputs.empty() && outputs[0].defined() &&
                      term.count == static_cast<double>(outputs[0].numel()));
  });
}

bool MayFitByChance(const LossShape& shape, const Weigher& weigher,
                    const Call& call) {
  const Basis basis = weigher.basis();
  const bool counts_data =
      basis == Basis::kMask ||
      ((basis == Basis::kLabels || basis == Basis::kShiftedLabels) &&
       LabelsOf(call.microbatch(0)).defined());
  const auto over_labels =
      std::ranges::count_if(shape.means, &MeanTerm::over_labels);
  if (over_labels > 0 && over_labels < std::ssize(shape.means)) return true;
  return !(counts_data && weigher.is_exact()) &&
         std::ranges::any_of(shape.means, [](const MeanTerm& term) {
           return !term.over_labels &&
                  (term.factor.defined() || term.over_selection);
         });
}

std::pair<Basis, bool> BasisOf(const LossShape& shape, const Weigher& weigher,
                               int microbatch, const Call& call) {
  using enum Basis;
  if (shape.kind == LossShape::Kind::kSum) return {kSum, false};
  if (shape.means.empty())
    return {weigher.count(kLabels, microbatch) > 0 ? kLabels : kElements,
            false};
  const MeanTerm& term = shape.means[0];
  // Any other count fits by chance.
  if (weigher.has_learnt_mask()) {
    return {kMask, IsNear(DivisorOf(term), weigher.count(kMask, microbatch),
                          term.precision)};
  }
  auto order =
      term.factor.defined() || term.over_selection
          ? std::array{kLabels, kShiftedLabels, kElements, kRows, kMask}
          : std::array{kElements, kRows, kLabels, kShiftedLabels, kMask};
  if (AreShifted(term, LabelsOf(call.microbatch(microbatch))))
    std::swap(order[0], order[1]);
  // A row that is full fits both, and labels that show no padding need a mask.
  const Totals& totals = weigher.totals();
  if (order[0] == kLabels && !term.over_labels &&
      weigher.MaskOf(call.microbatch(microbatch)).defined() &&
      totals[static_cast<int>(kLabels)] == totals[static_cast<int>(kElements)])
    std::ranges::rotate(order, order.end() - 1);
  const auto find = [&](double number) {
    return std::ranges::find_if(order, [&](Basis basis) {
      return IsNear(number, weigher.count(basis, microbatch), term.precision);
    });
  };
  const auto* found = find(DivisorOf(term));
  const bool is_exact = found != order.end();
  if (!is_exact && term.first_divisor > 0) found = find(*term.first_divisor);
  return {found != order.end() ? *found : order[0], is_exact};
}

}  // namespace pipeloom::internal

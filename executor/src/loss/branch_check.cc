#include "executor/src/loss/branch_check.h"

#include <ATen/ATen.h>

#include <cmath>
#include <ranges>
#include <utility>

#include "executor/src/loss/divisors.h"

namespace pipeloom::internal {
namespace {

// The second and the third are weighed by the first.
enum TermFigure : int64_t {
  kTermCount,
  kTermFactor,
  kTermRatio,
  kHasTerm,
  // The replica has as many names as come before this one.
  kIsItsSize,
  kConstants
};
static_assert(kConstants + 1 == BranchCheck::kFiguresPerName);

constexpr double kPrecision = 1e-4;

// What has overflowed shows nothing.
bool Differ(double a, double b, double precision = kPrecision) {
  return std::abs(a - b) > precision * std::max(std::abs(a), std::abs(b));
}

absl::Status RefuseBranches() {
  return AskForReduction(
      "it leaves terms out where they have no labels, and nothing shows that "
      "it would scale the rest alike beside them. Add every term in every "
      "microbatch, even as a mean over nothing");
}

// Stacks the count of each of `means`, and their `figure` where that is not 0.
std::pair<at::Tensor, at::Tensor> Gather(
    const std::vector<BranchCheck::Mean>& means,
    at::Tensor BranchCheck::Mean::* figure) {
  Tensors counts;
  Tensors figures;
  for (const BranchCheck::Mean& mean : means) {
    counts.push_back(mean.count);
    figures.push_back(mean.*figure);
  }
  at::Tensor stacked = at::stack(counts);
  return {stacked, at::stack(figures).where(stacked > 0, std::nan(""))};
}

}  // namespace

void BranchCheck::Add(const std::map<std::string, Mean>& means,
                      at::Tensor constants) {
  for (const auto& [name, mean] : means) means_[name].push_back(mean);
  constants_.push_back(std::move(constants));
  most_means_ = std::max(most_means_, means.size());
}

absl::Status BranchCheck::Compare(bool is_split, Audit& audit) const {
  if (most_means_ < means_.size()) return RefuseBranches();
  const auto all = means_ | std::views::values;
  const bool branches =
      is_gated_ || std::ranges::any_of(all, [&](const auto& each) {
        return each.size() < constants_.size();
      });
  if (means_.empty() || !(branches || is_split)) return absl::OkStatus();
  Tensors rows;
  for (const std::vector<Mean>& each : all)
    rows.push_back(Gather(each, &Mean::factor).second);
  if (branches) rows.push_back(at::stack(constants_));
  std::vector<int64_t> sizes;
  for (const at::Tensor& row : rows) sizes.push_back(row.numel());
  return audit.Require(at::cat(rows), [=](absl::Span<const double> known) {
    for (const int64_t size : sizes) {
      double low = std::nan("");
      double high = low;
      for (const double each : known.first(size)) {
        low = std::fmin(low, each);
        high = std::fmax(high, each);
      }
      known.remove_prefix(size);
      if (Differ(low, high))
        return branches ? RefuseBranches() : RefuseOtherFactors();
    }
    return absl::OkStatus();
  });
}

at::Tensor BranchCheck::Summary(
    const std::map<std::string, at::Tensor>& counts) const {
  const at::Tensor constants = at::stack(constants_).mean();
  const at::Tensor zero = at::zeros_like(constants);
  const at::Tensor one = at::ones_like(constants);
  Tensors figures;
  size_t index = 0;
  for (const auto& [name, count] : counts) {
    figures.push_back(count);
    if (const auto found = means_.find(name); found == means_.end()) {
      figures.insert(figures.end(), {zero, zero, zero});
    } else {
      const auto [each, factors] = Gather(found->second, &Mean::factor);
      const at::Tensor ratios = Gather(found->second, &Mean::ratio).second;
      figures.insert(figures.end(), {(each * factors).nansum(),
                                     (each * ratios).nansum(), one});
    }
    figures.insert(figures.end(),
                   {index++ == means_.size() ? one : zero, constants});
  }
  return at::stack(figures);
}

at::Tensor BranchCheck::SharesDiffer(const at::Tensor& own,
                                     const at::Tensor& mean) {
  const auto column = [](const at::Tensor& summary, TermFigure figure) {
    return summary.view({-1, kFiguresPerName}).select(1, figure);
  };
  const at::Tensor shares =
      (column(own, kTermCount) / column(mean, kTermCount))
          .where(column(mean, kHasTerm) > 0, std::nan(""));
  return (shares - shares.nanmean()).abs_().gt(1e-6).any();
}

absl::Status BranchCheck::Judge(absl::Span<const double> own,
                                absl::Span<const double> mean, bool is_gated) {
  size_t names = 0;
  bool branches = is_gated;
  bool factors_differ = Differ(own[kConstants], mean[kConstants]);
  for (size_t at = 0; at < own.size(); at += kFiguresPerName) {
    const auto differ = [&](TermFigure figure, double precision) {
      return Differ(own[at + figure] / own[at + kTermCount],
                    mean[at + figure] / mean[at + kTermCount], precision);
    };
    // A count may have 16 bits. One that is left out has the ratio 0.
    if (differ(kTermRatio, 2e-2)) return RefuseOtherDivisors();
    factors_differ |= differ(kTermFactor, kPrecision);
    if (mean[at + kHasTerm] == 0) continue;
    // Only those with nothing to count have it.
    if (mean[at + kTermCount] > 0 && mean[at + kTermRatio] == 0)
      return RefuseOtherDivisors();
    ++names;
    branches |= Differ(mean[at + kHasTerm], 1, 1e-9);
  }
  return branches && (factors_differ ||
                      mean[names * kFiguresPerName + kIsItsSize] == 0)
             ? RefuseBranches()
             : absl::OkStatus();
}

}  // namespace pipeloom::internal

#include "executor/src/loss/returned_metrics.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <ranges>

#include "executor/src/run/pinned.h"

namespace pipeloom::internal {
namespace {

// Brings numbers of the host's and of a device's together in a few kernels.
class Gatherer {
 public:
  void Add(double number) {
    known_.push_back(number);
    others_.emplace_back();
  }
  void Add(const at::Tensor& number, double otherwise) {
    const bool is_far = number.defined() && !number.is_cpu();
    Add(is_far ? 0 : number.defined() ? number.item<double>() : otherwise);
    if (is_far) others_.back() = number.reshape({}).to(at::kDouble);
  }

  at::Tensor Take(c10::Device device) {
    at::Tensor all = FromHost(known_, device);
    if (std::ranges::none_of(others_, &at::Tensor::defined)) return all;
    std::ranges::replace_if(others_, std::not_fn(&at::Tensor::defined),
                            at::zeros({}, all.options()));
    return all.add_(at::stack(others_));
  }

 private:
  std::vector<double> known_;
  Tensors others_;
};

// What is gathered of each part, in this order.
enum Column { kValue, kIsThere, kCount, kFactor, kIsFloored };

constexpr int64_t kOfWays = kNumWays * 3;
enum Appendix : int64_t { kDivides = kOfWays, kBlankRows };

// [metrics, kNumWays, 3]
at::Tensor ByWay(const at::Tensor& tallies) {
  return tallies.view({-1, kTallySize})
      .slice(1, 0, kOfWays)
      .unflatten(1, {kNumWays, 3});
}

std::optional<Reading> ReadingOf(const at::Tensor& number,
                                 const OpWatch& watch) {
  std::optional<LossShape> shape = watch.ShapeOf(number);
  if (!shape || shape->means.size() > 1) return std::nullopt;
  const Division division = watch.DivisionOf(number);
  return Reading{*std::move(shape), division.may_be_floored
                                        ? at::ones({}, at::kBool)
                                        : division.is_floored};
}

}  // namespace

void Returned::Read(const OpWatch& watch) {
  reading = ReadingOf(value, watch);
  if (reading || !value.is_cpu()) return;
  const auto own = value.item<double>();
  for (const auto& [tensor, number, key] : watch.items()) {
    if (number != own && !(std::isnan(number) && std::isnan(own))) continue;
    if (auto found = ReadingOf(tensor, watch)) equal_items[key] = *found;
  }
}

const MeanTerm* Returned::mean() const {
  return reading && !reading->shape.means.empty() ? reading->shape.means.data()
                                                  : nullptr;
}

bool Returned::may_divide() const {
  return mean() != nullptr ||
         std::ranges::any_of(equal_items, [](const auto& item) {
           return !item.second.shape.means.empty();
         });
}

void MatchItems(std::vector<Returned>& parts) {
  // A 0 may stand in for an item that there was nothing to work out from, and
  // equal another by chance.
  const auto tells = [](const Returned& part) {
    return part.value.defined() &&
           (!part.value.is_cpu() || part.value.item<double>() != 0);
  };
  auto first = std::ranges::find_if(parts, tells);
  if (first == parts.end()) {
    first = std::ranges::find_if(
        parts, [](const Returned& part) { return !part.equal_items.empty(); });
  }
  if (first == parts.end()) return;
  for (const uint64_t key : first->equal_items | std::views::keys) {
    const auto agrees = [&](const Returned& part) {
      return !tells(part) || part.equal_items.contains(key);
    };
    if (!std::ranges::all_of(parts, agrees)) continue;
    for (Returned& part : parts) {
      if (part.equal_items.contains(key)) part.reading = part.equal_items[key];
    }
    return;
  }
  // Its operators differ between the microbatches, as a loop's over rows do.
  const auto is_plain = [&](const Returned& part) {
    return part.equal_items.size() == 1 ||
           (part.equal_items.empty() && !tells(part));
  };
  if (!std::ranges::all_of(parts, is_plain)) return;
  for (Returned& part : parts) {
    if (!part.equal_items.empty())
      part.reading = part.equal_items.begin()->second;
  }
}

at::Tensor TallyMetrics(const std::vector<MetricSeries>& metrics,
                        const std::vector<double>& rows,
                        const at::Tensor& loss_counts) {
  Gatherer numbers;
  std::vector<double> doubts;
  std::vector<double> have_divisors;
  for (const MetricSeries& metric : metrics) {
    doubts.insert(doubts.end(), metric.doubts.begin(), metric.doubts.end());
    const bool divides =
        metric.divides || std::ranges::any_of(metric.parts, &Returned::mean);
    have_divisors.push_back(divides ? 1 : 0);
    for (size_t index = 0; index < rows.size(); ++index) {
      const Returned& part = metric.parts[index];
      const double is_there = part.value.defined() ? 1 : 0;
      numbers.Add(part.value, 0);
      numbers.Add(is_there);
      if (const MeanTerm* mean = part.mean()) {
        numbers.Add(mean->count);
        numbers.Add(mean->factor, 1);
        numbers.Add(part.reading.value().is_floored, 0);
      } else {
        numbers.Add(divides ? 0 : rows[index]);
        numbers.Add(is_there);
        numbers.Add(0);
      }
    }
  }
  const c10::Device device = loss_counts.device();
  const Tensors columns = numbers.Take(device)
                              .view({std::ssize(metrics), std::ssize(rows), -1})
                              .unbind(2);
  const at::Tensor& values = columns[kValue];
  const at::Tensor divisors = columns[kCount] * columns[kFactor];
  const at::Tensor weights = at::stack(
      {at::ones_like(values), divisors, columns[kIsThere] * loss_counts}, 1);
  // A mean over nothing is NaN or 0. Any other number over nothing is lost, and
  // leaves its own mean unknown. The loss's weights may well pass it over.
  const at::Tensor is_lost = divisors.eq(0) & values.abs().gt(0);
  const at::Tensor terms =
      (weights * values.unsqueeze(1)).where(weights != 0, 0);
  terms.select(1, kAsOwnMean).masked_fill_(is_lost, std::nan(""));
  weights.select(1, kAsOwnMean).mul_(1 - columns[kIsFloored]);
  const at::Tensor by_way =
      at::stack({terms.sum(2), weights.sum(2),
                 FromHost(doubts, device).view({-1, kNumWays})},
                2);
  const at::Tensor divides = FromHost(have_divisors, device);
  const at::Tensor is_blank = divides.eq(0) & values.nan_to_num().eq(0).all(1);
  return at::cat(
      {by_way.flatten(1), at::stack({divides, divisors.sum(1) * is_blank}, 1)},
      1);
}

at::Tensor ValuesByWay(const at::Tensor& tallies) {
  const Tensors columns = ByWay(tallies).clone().unbind(2);
  const at::Tensor all = tallies.view({-1, kTallySize});
  columns[1]
      .select(1, kAsOwnMean)
      .sub_(all.select(1, kBlankRows) * all.select(1, kDivides).gt(0));
  const at::Tensor means = columns[0] / columns[1];
  const at::Tensor counts = columns[1].ne(0) | columns[0].isnan();
  // With nothing to weigh by, the way before stands in.
  Tensors values = {columns[0].select(1, kAsSum)};
  for (const MetricWay way : {kAsOwnMean, kLikeTheLoss}) {
    values.push_back(
        means.select(1, way).where(counts.select(1, way), values.back()));
  }
  return at::stack(values, 1);
}

at::Tensor LikeliestValues(const at::Tensor& tallies) {
  const auto [doubt, way] =
      ByWay(tallies).select(2, 2).min(1, /*keepdim=*/true);
  return ValuesByWay(tallies)
      .gather(1, way)
      .masked_fill_(doubt >= 1, std::nan(""))
      .squeeze(1);
}

}  // namespace pipeloom::internal

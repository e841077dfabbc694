#include "executor/src/loss/metric_tally.h"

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

// What a part divides by. Without a reading of a mean it weighs nothing.
struct Denominator {
  double count = 0;
  at::Tensor factor;
  // It has only been raised to `count`, and is truly 0.
  at::Tensor is_floored;
};

// Those that a part may have.
std::vector<Denominator> DenominatorsOf(const Returned& part, double rows,
                                        const MetricFacts& facts) {
  std::vector<Denominator> all;
  for (const auto& [shape, division, is_derived] : part.readings) {
    if (shape.means.empty()) all.emplace_back();
    // A lone row's `/ len(x)` looks just like `/ max(count, 1)`.
    const bool may_be_rows = rows == 1 && !facts.divides_by_data;
    const at::Tensor floor =
        division.follows_zero ? at::ones({}, at::kBool) : division.is_floored;
    for (const MeanTerm& mean : shape.means) {
      const bool may_be_floor =
          floor.defined() && (mean.factor.defined() || !facts.divides_by_size);
      if (may_be_floor) all.push_back({mean.count, mean.factor, floor});
      if (!may_be_floor || (may_be_rows && !mean.factor.defined()))
        all.push_back({mean.count, mean.factor});
    }
  }
  if (all.empty()) all.emplace_back();
  return all;
}

// It is in proportion to the first only if they all are.
Denominator RivalAmong(const std::vector<Denominator>& all) {
  if (all.size() <= 2) return all.back();
  at::Tensor sum = at::zeros({}, at::kDouble);
  for (size_t index = 1; index < all.size(); ++index) {
    const auto& [count, factor, is_floored] = all[index];
    at::Tensor own = at::full({}, count, at::kDouble);
    if (factor.defined()) own = own * factor.to(at::kDouble);
    if (is_floored.defined()) own = own * is_floored.logical_not();
    sum = sum + own;
  }
  return {1 / static_cast<double>(all.size() - 1), sum};
}

// What is gathered of each part. A Denominator's three numbers follow twice.
enum Column { kValue, kIsThere, kRowsOfPart, kFirstDenominator };

// A tally has a numerator for each way and for the rival, their denominators,
// whether each way is ruled out, and these flags.
constexpr int64_t kRival = kNumWays;
constexpr int64_t kQuotients = kNumWays + 1;
constexpr int64_t kFirstRuledOut = 2 * kQuotients;
enum Flag : int64_t {
  // A part is read as a mean, or as a sum.
  kReadsAsMean = kFirstRuledOut + kNumWays,
  kSeemsSum,
  // A part has no reading, and is not 0, or is.
  kIsUnread,
  kStandsIn,
  // A part equals a mean, and a number that cannot be read.
  kHasTwin,
  // Python has worked it out, or may have where it has only been 0.
  kIsDerived,
  kBlankMayBeDerived,
  kDivides,
  kDividesBySize,
  kDividesByData,
  kNumEntries
};
static_assert(kNumEntries == kTallySize);

void AddFlags(const MetricSeries& metric, std::vector<double>& flags) {
  const MetricFacts& facts = metric.facts;
  bool reads_as_mean = false;
  bool is_unread = false;
  bool stands_in = false;
  bool has_twin = false;
  bool is_derived = false;
  bool may_be_derived = false;
  for (const Returned& part : metric.parts) {
    const auto means = std::ranges::count_if(part.readings, &Reading::divides);
    reads_as_mean |= means > 0 && !metric.is_blank;
    is_derived |= std::ranges::any_of(part.readings, &Reading::is_derived);
    may_be_derived |= metric.is_blank &&
                      std::ranges::any_of(part.equal_items | std::views::values,
                                          &Reading::is_derived);
    has_twin |= means > 0 && !part.is_zero() &&
                std::ranges::any_of(part.readings, [](const Reading& each) {
                  return each.shape.kind == LossShape::Kind::kUnsure;
                });
    if (means == 0) (part.is_zero() ? stands_in : is_unread) = true;
  }
  for (const bool may_be : facts.may_be) flags.push_back(may_be ? 0 : 1);
  for (const bool flag : {reads_as_mean, facts.seems_sum, is_unread, stands_in,
                          has_twin, is_derived, may_be_derived, facts.divides,
                          facts.divides_by_size, facts.divides_by_data})
    flags.push_back(flag ? 1 : 0);
}

}  // namespace

bool HasRivalDivisors(const Returned& part, double rows,
                      const MetricFacts& facts) {
  if (part.readings.size() == 1 && part.readings[0].shape.means.size() > 1)
    return false;
  const std::vector<Denominator> all = DenominatorsOf(part, rows, facts);
  return std::ranges::any_of(all, [&](const Denominator& each) {
    return each.count != all[0].count ||
           each.is_floored.defined() != all[0].is_floored.defined();
  });
}

at::Tensor TallyMetrics(const std::vector<MetricSeries>& metrics,
                        const std::vector<double>& rows,
                        const at::Tensor& loss_counts) {
  Gatherer numbers;
  std::vector<double> flags;
  for (const MetricSeries& metric : metrics) {
    AddFlags(metric, flags);
    for (size_t index = 0; index < rows.size(); ++index) {
      const Returned& part = metric.parts[index];
      numbers.Add(part.value, 0);
      numbers.Add(part.value.defined() ? 1 : 0);
      numbers.Add(rows[index]);
      const auto all = DenominatorsOf(part, rows[index], metric.facts);
      for (const Denominator& each : {all[0], RivalAmong(all)}) {
        numbers.Add(each.count);
        numbers.Add(each.factor, 1);
        numbers.Add(each.is_floored, 0);
      }
    }
  }
  const c10::Device device = loss_counts.device();
  const at::Tensor gathered =
      numbers.Take(device).view({std::ssize(metrics), std::ssize(rows), -1});
  const at::Tensor values = gathered.slice(2, kValue, kValue + 1);
  const Tensors own =
      gathered.slice(2, kFirstDenominator).unflatten(2, {2, 3}).unbind(3);
  const auto by_way = [&](const at::Tensor& divisors) {
    return at::stack(
        {at::ones_like(gathered.select(2, kValue)), divisors.select(2, 0),
         gathered.select(2, kRowsOfPart),
         gathered.select(2, kIsThere) * loss_counts, divisors.select(2, 1)},
        2);
  };
  const at::Tensor divisors = own[0] * own[1];
  const at::Tensor weights = by_way(divisors);
  // A mean over nothing is NaN or 0. Any other number over nothing is lost, and
  // leaves its own mean unknown. The loss's weights may well pass it over.
  const at::Tensor terms = (weights * values).where(weights != 0, 0);
  const Tensors is_lost = (divisors.eq(0) & values.abs().gt(0)).unbind(2);
  terms.select(2, kAsOwnMean).masked_fill_(is_lost[0], std::nan(""));
  terms.select(2, kRival).masked_fill_(is_lost[1], std::nan(""));
  return at::cat({terms.sum(1), by_way(divisors * (1 - own[2])).sum(1),
                  FromHost(flags, device).view({std::ssize(metrics), -1})},
                 1);
}

at::Tensor ValuesByWay(const at::Tensor& tallies) {
  const at::Tensor all = tallies.view({-1, kTallySize});
  const at::Tensor sums = all.slice(1, 0, kQuotients);
  const at::Tensor counts = all.slice(1, kQuotients, 2 * kQuotients);
  const at::Tensor sum = sums.slice(1, kAsSum, kAsSum + 1);
  at::Tensor values = (sums / counts).where(counts.ne(0) | sums.isnan(), sum);
  values.select(1, kAsSum).copy_(sum.squeeze(1));
  // A loss with nothing to count leaves it to the rows.
  const at::Tensor like_loss = values.select(1, kLikeTheLoss);
  like_loss.copy_(like_loss.where(counts.select(1, kLikeTheLoss).ne(0),
                                  values.select(1, kByRows)));
  return values;
}

MetricValues ChooseValues(const at::Tensor& tallies) {
  const at::Tensor by_way = ValuesByWay(tallies);
  const Tensors values = by_way.unbind(1);
  const at::Tensor all = tallies.view({-1, kTallySize});
  const Tensors flags = all.gt(0).unbind(1);
  const Tensors may_be =
      all.slice(1, kFirstRuledOut, kFirstRuledOut + kNumWays).eq(0).unbind(1);
  const at::Tensor apart = at::isclose(by_way.unsqueeze(1), by_way.unsqueeze(2),
                                       1e-6, 0, /*equal_nan=*/true)
                               .logical_not_();
  const auto differ = [&](int64_t one, int64_t other) {
    return apart.select(1, one).select(1, other);
  };

  const at::Tensor may_be_diluted =
      flags[kStandsIn] & (flags[kDividesBySize] | ~flags[kDividesByData]) &
      may_be[kByRows];
  const at::Tensor is_own =
      may_be[kAsOwnMean] & flags[kReadsAsMean] & ~flags[kIsUnread] &
      ~(may_be_diluted & flags[kDividesBySize] & flags[kIsDerived]);
  const at::Tensor is_other_mean = may_be[kByRows] | may_be[kLikeTheLoss];
  const at::Tensor is_sum =
      may_be[kAsSum] & ~is_own & (flags[kSeemsSum] | ~is_other_mean);
  // A 0 in place of a mean over all rows may stand for zeros, or for nothing.
  const at::Tensor doubts_own =
      differ(kAsOwnMean, kRival) |
      (flags[kHasTwin] &
       (differ(kAsOwnMean, kByRows) | differ(kAsOwnMean, kLikeTheLoss))) |
      (may_be_diluted & differ(kAsOwnMean, kByRows)) |
      (flags[kIsDerived] & flags[kBlankMayBeDerived]) |
      (may_be[kAsSum] & flags[kSeemsSum] & differ(kAsOwnMean, kAsSum));
  const at::Tensor doubts_other =
      (may_be[kAsOwnMean] & flags[kDivides] & flags[kIsUnread]) |
      (may_be[kByRows] & may_be[kLikeTheLoss] & differ(kByRows, kLikeTheLoss));
  const at::Tensor is_in_doubt =
      doubts_own.where(is_own, doubts_other & ~is_sum);

  at::Tensor chosen =
      values[kLikeTheLoss].where(may_be[kLikeTheLoss], values[kByRows]);
  chosen =
      values[kAsSum].where(is_sum, values[kAsOwnMean].where(is_own, chosen));
  // With only its own mean left, one that has been 0 throughout is 0.
  const at::Tensor is_known = is_own | is_sum | is_other_mean |
                              (may_be[kAsOwnMean] & ~flags[kIsUnread]);
  return {chosen.masked_fill_(is_in_doubt | ~is_known, std::nan("")),
          is_in_doubt};
}

}  // namespace pipeloom::internal

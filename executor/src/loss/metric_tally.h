// Adds up a returned metric in every way that it might be reduced. Replicas add
// up those tallies, with what speaks against each way, and one is then chosen.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_METRIC_TALLY_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_METRIC_TALLY_H_

#include <array>
#include <cstdint>
#include <vector>

#include "executor/src/loss/returned_metrics.h"

namespace pipeloom::internal {

enum MetricWay : int64_t {
  kAsSum,
  // A mean over what it has been seen to divide by.
  kAsOwnMean,
  // Where it is left out, it counts as 0.
  kByRows,
  kLikeTheLoss,
  kNumWays
};

// What all calls so far have shown of a metric.
struct MetricFacts {
  std::array<bool, kNumWays> may_be = {true, true, true, true};
  // It is known to have a divisor, though no part may show that.
  bool divides = false;
  // That is known to be a size, or to be a count of the data.
  bool divides_by_size = false;
  bool divides_by_data = false;
  // Its operators or its type suggest one.
  bool seems_sum = false;
};

// One metric over some microbatches.
struct MetricSeries {
  // Those of microbatches that have left it out have no value.
  std::vector<Returned> parts;
  MetricFacts facts;
  // All have been 0 so far, so the parts' readings may be of other numbers.
  bool is_blank = false;
};

// Whether a `part` of so many `rows` may have divided by one of the host's
// numbers or by another.
bool HasRivalDivisors(const Returned& part, double rows,
                      const MetricFacts& facts);

inline constexpr int64_t kTallySize = 3 * kNumWays + 12;

// Gives [metrics, kTallySize] beside the `loss_counts`. Those and the `rows`
// have a number for each part. None of these three waits for the device.
at::Tensor TallyMetrics(const std::vector<MetricSeries>& metrics,
                        const std::vector<double>& rows,
                        const at::Tensor& loss_counts);
// [metrics, kNumWays + 1]: what each way makes of each, and last its own mean
// if other readings are the true ones.
at::Tensor ValuesByWay(const at::Tensor& tallies);

// Each has an entry for each metric.
struct MetricValues {
  // NaN if all ways are ruled out, or if it is in doubt.
  at::Tensor values;
  // Ways that nothing has told apart give different values.
  at::Tensor is_in_doubt;
};
MetricValues ChooseValues(const at::Tensor& tallies);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_METRIC_TALLY_H_

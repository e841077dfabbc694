// The numbers that come beside a loss with no word of how they are reduced.
// Each is added up in every way that it might be. Replicas then add up those
// tallies and their doubts, and the least doubted way is taken.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_RETURNED_METRICS_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_RETURNED_METRICS_H_

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "executor/src/loss/op_watch.h"

namespace pipeloom::internal {

enum MetricWay : int64_t {
  kAsSum,
  // A mean over what it has been seen to divide by, or else over the rows.
  kAsOwnMean,
  kLikeTheLoss,
  kNumWays
};
// What speaks against each way. 1 rules it out.
using Doubts = std::array<double, kNumWays>;

// The operators of a number that is plainly a sum, or one mean.
struct Reading {
  LossShape shape;
  // See Division::is_floored.
  at::Tensor is_floored;
};

// What one call of a stage or a loss function gave for a metric.
struct Returned {
  // Fills in what `watch` has seen of the value.
  void Read(const OpWatch& watch);
  // Null unless its reading is of a mean.
  const MeanTerm* mean() const;
  // Whether it has one, or may be given one by MatchItems().
  bool may_divide() const;

  // One float64, wherever it was made.
  at::Tensor value;
  bool is_integer = false;
  // The stage has given it, and not the loss function.
  bool is_of_stage = false;
  std::optional<Reading> reading;
  // A host's number may be any of OpWatch::items() that has its value. These
  // are by their keys.
  std::map<uint64_t, Reading> equal_items;
};

// Gives the `parts` that are a host's numbers the readings of an item that all
// of them equal, or else of the one item that each does.
void MatchItems(std::vector<Returned>& parts);

// One metric over some microbatches.
struct MetricSeries {
  // Those of microbatches that have left it out have no value.
  std::vector<Returned> parts;
  // It is known to have a divisor of its own, though no part may show that.
  bool divides = false;
  Doubts doubts = {};
};

// For each metric and way: a numerator, a denominator and the doubt. Then
// whether it has a divisor of its own, and its rows if it has only been 0. That
// may stand in for a mean whose divisor only other replicas have seen.
inline constexpr int64_t kTallySize = kNumWays * 3 + 2;

// Gives [metrics, kTallySize] beside the `loss_counts`, and does not wait for
// their device. Those and the `rows` have a number for each part.
at::Tensor TallyMetrics(const std::vector<MetricSeries>& metrics,
                        const std::vector<double>& rows,
                        const at::Tensor& loss_counts);
// [metrics, kNumWays]: what each way makes of each.
at::Tensor ValuesByWay(const at::Tensor& tallies);
// [metrics]: by the least doubted way, or NaN if all are ruled out.
at::Tensor LikeliestValues(const at::Tensor& tallies);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_RETURNED_METRICS_H_

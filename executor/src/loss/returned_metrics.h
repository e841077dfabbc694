// The numbers that come beside a loss with no word of how they are reduced, and
// what their operators show of that.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_RETURNED_METRICS_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_RETURNED_METRICS_H_

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "executor/src/loss/op_watch.h"

namespace pipeloom::internal {

// What the operators of a number show. That may be neither a sum nor means.
struct Reading {
  bool divides() const { return !shape.means.empty(); }
  bool sums() const { return shape.kind == LossShape::Kind::kSum; }

  LossShape shape;
  Division division;
  // Python has worked the number out from those that it has read.
  bool is_derived = false;
};

// What one call of a stage or a loss function gave for a metric.
struct Returned {
  // Fills in what `watch` has seen of the value, in a call on that `batch`.
  void Read(const OpWatch& watch, const Batch& batch);
  // A 0 shows nothing. It may stand in for what there was nothing to work out
  // from, and equal any other number by chance.
  bool is_zero() const;
  // Whether a reading does, or one that ItemMatcher may give it.
  bool may_divide() const;

  // One float64, wherever it was made.
  at::Tensor value;
  bool is_integer = false;
  // The stage has given it, and not the loss function.
  bool is_of_stage = false;
  // One of these is true, if there are any. A tensor has at most one.
  std::vector<Reading> readings;
  // A host's number may be anything of its value that the host has read, or a
  // quotient of those. Each has the same key in every call.
  std::map<uint64_t, Reading> equal_items;
  // How many numbers the stage has read in that call.
  int items_of_stage = 0;
};

// Finds which of its equal items one metric is, over many calls.
class ItemMatcher {
 public:
  // Gives readings to the `parts` that are a host's numbers. It returns false
  // if those are a guess, since all have been 0 so far.
  bool Match(std::vector<Returned>& parts);

 private:
  // Those that have fitted every value so far.
  std::set<uint64_t> keys_;
  int most_items_of_stage_ = 0;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_RETURNED_METRICS_H_

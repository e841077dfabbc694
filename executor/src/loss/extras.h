// The auxiliary losses and metrics of one microbatch.
//
// They travel to the last stage behind each stage's outputs. There the losses
// are weighed, and so need no gradient path or all-reduce of their own.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_EXTRAS_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_EXTRAS_H_

#include <c10/core/Device.h>

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "executor/src/loss/returned_metrics.h"
#include "executor/src/loss/weigher.h"
#include "executor/src/run/mailbox.h"
#include "pipeloom/executor/stage.h"

namespace pipeloom::internal {

using ReturnedMetrics = std::map<std::string, Returned>;

class AddedWatch;

class Extras {
 public:
  // Takes those that Pack() has added from the end of a message.
  void Unpack(Tensors& tensors, Labels& labels);
  void Pack(Tensors& tensors, Labels& labels) const;
  // How many tensors that adds.
  int size() const {
    return (loss.defined() ? 1 : 0) + (names_.empty() ? 0 : 1);
  }

  // These throw for what is not one number.
  void AddLoss(const at::Tensor& more, AddedReduction reduction, bool training);
  void Report(std::string_view name, const at::Tensor& value,
              MetricReduction reduction);

  // A term of the step's loss that is all the `sum`s over all the `count`s,
  // if it has any.
  void ReportTerm(std::string_view name, const at::Tensor& sum,
                  const at::Tensor& count);

  // On the last stage: `own` plus the losses that are weighed like it, and then
  // the added mean and sum, unless nothing was added.
  Tensors Join(const at::Tensor& own, int microbatch, const Weigher& weigher);

  // If there are any losses so far: their sum for each AddedReduction.
  at::Tensor loss;
  // Metrics whose reduction is yet to be found.
  ReturnedMetrics returned;
  // Then it keeps nothing else.
  bool is_of_trial = false;
  // The number of the running stage's first node.
  uint64_t first_node = 0;
  bool has_reduction = false;
  // There may be one while the stage runs.
  AddedWatch* watch = nullptr;
  // The stage has added a loss that is taken for a mean over the rows.
  bool has_assumed_mean = false;
  c10::Device device = at::kCPU;

 private:
  friend class Metrics;

  // A line for each metric: a letter for its reduction, and its name.
  std::string names_;
  // Vectors that hold their values in that order.
  Tensors values_;
};

// The reported ones of a whole call, on the last stage's rank.
class Metrics {
 public:
  void Add(const Extras& extras, int microbatch, int num_microbatches);
  // Ends the call. Each key starts with the letter for its reduction.
  std::map<std::string, at::Tensor> Reduce(const Weigher& weigher);
  void Clear() { *this = {}; }
  // The keys, each on a line.
  std::string Names() const;
  // Takes from a call's `reduced` metrics those that are terms of the loss, and
  // returns what they add to it, if anything.
  static at::Tensor TakeAddedLoss(std::map<std::string, at::Tensor>& reduced);

  static bool IsMean(std::string_view key) { return key[0] == 'm'; }

 private:
  std::map<std::string, Tensors> values_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_EXTRAS_H_

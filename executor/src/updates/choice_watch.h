// Finds elements that the trainer picks among a rank's weights, as in global
// pruning. The unsplit model would have picked among all ranks'.

#ifndef PIPELOOM_EXECUTOR_SRC_UPDATES_CHOICE_WATCH_H_
#define PIPELOOM_EXECUTOR_SRC_UPDATES_CHOICE_WATCH_H_

#include <cstdint>
#include <limits>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "executor/src/operators/operator_call.h"
#include "executor/src/rows/by_memory.h"
#include "executor/src/updates/flow.h"

namespace pipeloom::internal {

// It follows the weights, the gradients and the scores that are made of them,
// such as an optimiser's state, from step to step. A choice is a ranking of
// scores from all over the rank, or a comparison with a number made of such.
// So is scaling by such a number, unless a StatisticWatch follows that.
// What NumPy does is not seen, so a mask or a bound that comes from the host is
// taken for a choice once that has been handed scores from all over the rank.
class ChoiceWatch {
 public:
  // They must outlive it.
  explicit ChoiceWatch(const ExecutorOptions& options) : options_(options) {}

  // All are this rank's parts, and a gradient may be undefined.
  struct Weight {
    // It stays the same from step to step.
    const void* identity;
    at::Tensor values;
    at::Tensor gradient;
  };
  // After each step. It `is_alone` if no StatisticWatch has the gradients.
  void Begin(const std::vector<Weight>& weights, bool is_alone);

  // Returns whether it has to do with any of that.
  bool See(const OperatorCall& op, const std::vector<c10::IValue>& outputs);
  // For the gradients that an optimiser is about to apply.
  void Apply(const Tensors& gradients);
  // Whether the latest gradients have gone into a weight.
  bool has_seen_update() const { return updated_ == step_; }
  // With `is_over`, the next step will find what is kept now.
  absl::Status Verdict(bool is_over) const;

 private:
  struct Origin {
    bool empty() const { return last < 0 && step == 0 && !choice; }
    Origin Unplaced() const {
      return {.step = step, .choice = choice, .keeps_order = keeps_order};
    }

    // The places of the first and the last weight that it is of.
    int first = std::numeric_limits<int>::max();
    int last = -1;
    // The latest step whose gradients it is of, or 0.
    int64_t step = 0;
    CodePlace choice;
    // That has only scaled it by a number of the gradients.
    bool keeps_order = false;
  };
  struct Span {
    Bytes bytes;
    Origin origin;
    // It goes by a choice, and has some weight's shape.
    bool is_mask = false;
  };
  struct Memory {
    // The latest step whose weights or gradients it has held.
    int64_t step = 0;
    std::vector<Span> spans;
  };

  static void Merge(const Origin& from, Origin& into);
  void Own(const at::Tensor& tensor, Origin origin);
  bool IsWide(const Origin& origin) const;
  bool HasWeightsShape(const at::Tensor& tensor) const;
  Origin Read(const at::Tensor& tensor) const;
  Origin Derive(const OperatorCall& op, const Tensors& operands);
  void Write(const at::Tensor& tensor, Origin origin, bool may_be_mask);
  void FollowHost(const OperatorCall& op,
                  const std::vector<c10::IValue>& outputs);
  void FollowContest(const OperatorCall& op);
  bool IsHostsChoice();
  void NoteReduction(const OperatorCall& op);

  const ExecutorOptions& options_;
  int64_t step_ = 0;
  bool is_alone_ = false;
  int64_t updated_ = -1;
  std::vector<const void*> identities_;
  std::vector<std::vector<int64_t>> shapes_;
  // How many weights before each place have a gradient, and how many in all.
  std::vector<int> trained_before_;
  ByMemory<Memory> memory_;
  // The sizes of the wide numbers that the host has read since the step.
  absl::flat_hash_map<double, Origin> numbers_;
  // What it has taken as arrays since the step, or since it last began to take
  // some after it had given something back, as a loop over weights does.
  Origin listed_;
  bool has_answered_ = false;
  bool has_masks_ = false;
  CodePlace applied_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_UPDATES_CHOICE_WATCH_H_

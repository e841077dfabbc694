// Where compute finds its inputs and leaves its outputs. Stages on one rank
// meet here directly; the Messenger carries the rest.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_MAILBOX_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_MAILBOX_H_

#include <string>
#include <utility>
#include <vector>

#include "executor/src/run/layout.h"
#include "pipeloom/executor/tensors.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom::internal {

// Numbers densely the messages that start or end on one rank.
class MessageIndex {
 public:
  MessageIndex(const Schedule& schedule, int rank)
      : graph_(schedule), first_(graph_.num_edges(), kNone) {
    for (int stage : StagesOfRank(schedule.placement, rank)) {
      for (const std::vector<int>* others :
           {&graph_.producers(stage), &graph_.consumers(stage)}) {
        for (int other : *others) {
          for (int edge : {graph_.EdgeIndex(stage, other),
                           graph_.EdgeIndex(other, stage)}) {
            if (first_[edge] == kNone)
              first_[edge] =
                  std::exchange(size_, size_ + schedule.num_microbatches);
          }
        }
      }
    }
  }

  const StageGraph& graph() const { return graph_; }
  int size() const { return size_; }
  int operator()(const Message& message) const {
    return first_[graph_.EdgeIndex(message.source, message.destination)] +
           message.microbatch;
  }

 private:
  StageGraph graph_;
  // For each edge, the number of its first microbatch.
  std::vector<int> first_;
  int size_ = 0;
};

// Empty, or one for each tensor.
using Labels = std::vector<std::string>;

// An activation here has requires_grad() if its gradient is wanted back.
class Mailbox {
 public:
  explicit Mailbox(const MessageIndex& index)
      : index_(index),
        boxes_(index.size()),
        labels_(index.size()),
        row_marks_(index.size()) {}

  void Put(const Message& message, Tensors tensors) {
    boxes_[index_(message)] = std::move(tensors);
  }
  Tensors Take(const Message& message) {
    return std::exchange(boxes_[index_(message)], {});
  }
  Labels& labels(const Message& message) { return labels_[index_(message)]; }
  RowMarks& row_marks(const Message& message) {
    return row_marks_[index_(message)];
  }
  void Clear() {
    boxes_.assign(boxes_.size(), {});
    labels_.assign(labels_.size(), {});
  }

 private:
  const MessageIndex& index_;
  std::vector<Tensors> boxes_;
  std::vector<Labels> labels_;
  std::vector<RowMarks> row_marks_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_MAILBOX_H_

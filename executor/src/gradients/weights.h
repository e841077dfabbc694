// Which weights a rank has, and which of them other stages or ranks have too.

#ifndef PIPELOOM_EXECUTOR_SRC_GRADIENTS_WEIGHTS_H_
#define PIPELOOM_EXECUTOR_SRC_GRADIENTS_WEIGHTS_H_

#include <map>
#include <string>
#include <unordered_set>
#include <vector>

#include "pipeloom/executor/options.h"
#include "pipeloom/executor/stage.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom::internal {

class TensorSet {
 public:
  // Returns whether `tensor` is new.
  bool Add(const at::Tensor& tensor) {
    return members_.insert(tensor.unsafeGetTensorImpl()).second;
  }
  bool Has(const at::Tensor& tensor) const {
    return members_.contains(tensor.unsafeGetTensorImpl());
  }

 private:
  std::unordered_set<const void*> members_;
};

// For each tied weight's name, the stages that hold it, ascending.
using TiedStages = std::map<std::string, std::vector<int>>;

struct TiedWeight {
  std::string name;
  // This rank's distinct copies, the earliest stage's first. May be empty.
  Tensors copies;
  // Whether the earliest stage of all is on this rank.
  bool owned = false;
  // The ranks that hold a copy, ascending.
  std::vector<int> ranks;
};

// No tensor appears twice in one list, however many stages name it.
struct Weights {
  Tensors all;
  // In the order of their names.
  std::vector<TiedWeight> tied;
  // For each stage, the untied weights whose gradients are complete when it has
  // finished: one that two stages share goes to the one that finishes later.
  std::map<int, Tensors> finished_by;
  // Those that another copy adds to the gradient norm, so that each counts
  // once.
  TensorSet counted_elsewhere;
};

// `stages` are this rank's, in ascending order.
Weights SortWeights(const Schedule& schedule, int rank,
                    const std::vector<Stage>& stages, const TiedStages& tied,
                    const std::vector<ShardGroup>& shard_groups);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_GRADIENTS_WEIGHTS_H_

// What an OpWatch knows of a tensor.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_OP_NOTE_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_OP_NOTE_H_

#include <algorithm>
#include <cstdint>
#include <optional>

#include "executor/src/loss/division.h"
#include "executor/src/loss/loss_graph.h"
#include "executor/src/loss/op_shape.h"
#include "executor/src/loss/recipe.h"
#include "executor/src/operators/by_tensor.h"

namespace pipeloom::internal {

struct OpNote {
  // It depends on a reduction over rows, or was picked by a mask.
  bool is_statistic = false;
  bool is_selected = false;
  // It has taken rows by their places, as in `chosen, rejected = x.chunk(2)`.
  bool is_of_some_rows = false;
  // It is made of positions alone, as a contrastive loss's labels are.
  bool is_positions = false;
  // No operator has filled it, so the host may have.
  bool is_raw = false;
  // In the loss function: the older tensors from which it has looked rows up.
  Tensors tables;
  // It is older than the watch, and has been written to.
  bool is_state = false;
  bool has_unproven_factor = false;
  Twists twists;
  // It is one number, made of the host's and of single buffers alone.
  bool is_of_host = false;
  // It is made of weights and numbers alone.
  bool is_of_weights = false;
  // The latest node before it that has joined rows.
  std::optional<uint64_t> origin;
  // The node at which it compared rows with a statistic.
  std::optional<uint64_t> ranking;
  // It has no graph, and has taken a number since the host's read here.
  std::optional<uint64_t> echo;
  // In the loss function: the statistics that it is, or is made of alone, and
  // those that have been spread over rows on the way to it.
  Tensors statistics;
  Tensors spread;
  // The one statistic that it takes, if that is a count by which all its
  // elements have been divided.
  at::Tensor count_below;
  std::optional<LossShape> shape;
  Recipe recipe;
  Division division;
};

// Adds those that `all` lacks.
inline void Unite(const Tensors& more, Tensors& all) {
  for (const at::Tensor& each : more) {
    if (std::ranges::count(all, each.unsafeGetTensorImpl(),
                           &at::Tensor::unsafeGetTensorImpl) == 0)
      all.push_back(each);
  }
}

class OpNotes : public ByTensor<OpNote> {
 public:
  // It is blank if there is none.
  const OpNote& operator[](const at::Tensor& tensor) const {
    const OpNote* note = Find(tensor);
    return note != nullptr ? *note : blank_;
  }
  bool IsSum(const at::Tensor& tensor) const {
    const std::optional<LossShape>& shape = (*this)[tensor].shape;
    return shape && shape->kind == LossShape::Kind::kSum;
  }

 private:
  const OpNote blank_ = {};
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_OP_NOTE_H_

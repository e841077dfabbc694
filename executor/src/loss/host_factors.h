// Tells which of the host's numbers that scale a loss may have come from the
// batch or its size.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_HOST_FACTORS_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_HOST_FACTORS_H_

#include <functional>
#include <utility>
#include <vector>

#include "executor/src/loss/op_note.h"
#include "executor/src/operators/operator_call.h"

namespace pipeloom::internal {

// It serves an OpWatch, whose `notes` must outlive it.
class HostFactors {
 public:
  // The rest of the arguments are for Factors.
  HostFactors(const OpNotes& notes, bool are_constant, double rows,
              Tensors shared)
      : notes_(notes),
        constant_factors_(are_constant),
        rows_(rows),
        shared_(std::move(shared)) {}

  // See ExecutorOptions::vouch_for_factor, which must outlive it.
  void Ask(const std::function<bool()>& vouch) { vouch_ = &vouch; }
  // The host has read this statistic.
  void AddRead(double number) { reads_.push_back(number); }

  Factors factors() const {
    return {constant_factors_, rows_, reads_, shared_};
  }
  // These give the OpNote of a single number its `is_of_host`, and that of any
  // result its `has_unproven_factor`.
  bool IsOfHost(const OperatorCall& op) const;
  bool TakesUnproven(const OperatorCall& op, const at::Tensor& result) const;

 private:
  const OpNotes& notes_;
  const bool constant_factors_;
  const double rows_;
  const Tensors shared_;
  const std::function<bool()>* vouch_ = nullptr;
  std::vector<double> reads_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_HOST_FACTORS_H_

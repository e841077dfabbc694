// Holds what a mean loss has divided by against what the weigher has counted.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_DIVISORS_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_DIVISORS_H_

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "executor/src/agreement/audit.h"
#include "executor/src/loss/loss_graph.h"
#include "executor/src/loss/weigher.h"

namespace pipeloom::internal {

class Divisors {
 public:
  Divisors(int num_microbatches, int num_replicas, Weigher& weigher,
           Audit& audit)
      : num_replicas_(num_replicas),
        weigher_(weigher),
        audit_(audit),
        observed_(num_microbatches) {}

  // With no `terms`, the loss has found nothing to count.
  void Add(int microbatch, std::vector<MeanTerm> terms) {
    observed_[microbatch] = std::move(terms);
  }
  // See Division::is_floored. That is right only with nothing to count.
  void AddFloor(int microbatch, at::Tensor is_floored) {
    floors_.emplace_back(microbatch, std::move(is_floored));
  }
  // See Division::has_dividend. That is right only with something to count.
  void AddDividend(int microbatch, at::Tensor has_dividend) {
    dividends_.emplace_back(microbatch, std::move(has_dividend));
  }
  // After a call's last loss.
  absl::Status Compare();
  // Stands for the terms' divisors for each thing counted. Replicas must agree.
  std::optional<double> ratio() const { return ratio_; }

 private:
  using Flags = std::vector<std::pair<int, at::Tensor>>;

  // Refuses a flag that is set in a microbatch that `is_empty`, or is not.
  absl::Status Check(Flags flags, bool is_empty, const char* why);

  const int num_replicas_;
  Weigher& weigher_;
  Audit& audit_;
  std::vector<std::optional<std::vector<MeanTerm>>> observed_;
  Flags floors_;
  Flags dividends_;
  std::optional<double> ratio_;
};

// The error for a loss whose reduction cannot be told, for the reason `why`.
absl::Status AskForReduction(const std::string& why);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_DIVISORS_H_

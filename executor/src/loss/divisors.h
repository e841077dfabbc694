// Holds what a mean loss has divided by against what has been counted.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_DIVISORS_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_DIVISORS_H_

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "executor/src/agreement/audit.h"
#include "executor/src/loss/division.h"
#include "executor/src/loss/loss_graph.h"

namespace pipeloom::internal {

class Divisors {
 public:
  // What the microbatches are weighed by.
  struct Counts {
    std::vector<double> on_host;
    // If this is defined, it stands in for those.
    at::Tensor on_device;
    // The first term must divide by the very count, and not by a multiple.
    bool are_exact = false;
    // The host waits to learn ratio().
    bool wants_ratio = false;
  };

  Divisors(int num_microbatches, Audit& audit)
      : audit_(&audit), observed_(num_microbatches) {}

  // With no `terms`, the loss has found nothing to count.
  void Add(int microbatch, std::vector<MeanTerm> terms) {
    observed_[microbatch] = std::move(terms);
  }
  // A floor is right only with nothing to count, and a dividend only with
  // something.
  void AddDivision(int microbatch, const Division& division);
  // In any microbatch so far.
  size_t most_terms() const;
  void DropTerms() { observed_.assign(observed_.size(), std::nullopt); }
  // After a call's last loss.
  absl::Status Compare(const Counts& counts);
  // Stands for the terms' divisors for each thing counted. Replicas must agree.
  std::optional<double> ratio() const { return ratio_; }

 private:
  using Flags = std::vector<std::pair<int, at::Tensor>>;

  // Refuses a flag that is set in a microbatch that `is_empty`, or is not.
  absl::Status Check(Flags flags, const Counts& counts, bool is_empty,
                     const char* why);

  Audit* audit_;
  std::vector<std::optional<std::vector<MeanTerm>>> observed_;
  Flags floors_;
  Flags dividends_;
  std::optional<double> ratio_;
};

// The error for a loss whose reduction cannot be told, for the reason `why`.
absl::Status AskForReduction(const std::string& why);
// Has the `audit` give that if one bool, on any device, is set.
absl::Status AskForReductionIf(const at::Tensor& flag, std::string why,
                               Audit& audit);
// The same for two reasons that several checks give.
absl::Status RefuseOtherFactors();
absl::Status RefuseOtherDivisors();

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_DIVISORS_H_

// Python may leave a term out where it has no labels, as in `if mask.any()`.
// The whole batch would have all terms. So some loss must show them together,
// and the others must have scaled theirs as that one has.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_BRANCH_CHECK_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_BRANCH_CHECK_H_

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "executor/src/agreement/audit.h"
#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

// It is of one call. Its tensors are single float64s on one device.
class BranchCheck {
 public:
  struct Mean {
    at::Tensor count;
    // All that scales it.
    at::Tensor factor;
    // Its divisor over `count`.
    at::Tensor ratio;
  };
  // For each loss. `constants` is the sum of its terms that take no batch.
  void Add(const std::map<std::string, Mean>& means, at::Tensor constants);
  // A loss has had a Term that is_gated.
  void AddGate() { is_gated_ = true; }
  bool is_gated() const { return is_gated_; }
  // A trial has had so many means, and its loss is held against its parts'.
  void AddTrial(size_t means) { most_means_ = std::max(most_means_, means); }

  // After the last loss. Microbatches that are not `split` from one batch may
  // have factors of their own, as replicas may, while all have the same terms.
  absl::Status Compare(bool is_split, Audit& audit) const;

  // The replicas average this vector, and judge that. `counts` has the same
  // names on each, with what that term has to count there, even if it is left
  // out.
  at::Tensor Summary(const std::map<std::string, at::Tensor>& counts) const;
  static absl::Status Judge(absl::Span<const double> own,
                            absl::Span<const double> mean, bool is_gated);
  // One bool: whether this replica has more of one term's count than of
  // another's.
  static at::Tensor SharesDiffer(const at::Tensor& own, const at::Tensor& mean);
  // The most that it holds for each name.
  static constexpr int64_t kFiguresPerName = 6;

 private:
  std::map<std::string, std::vector<Mean>> means_;
  Tensors constants_;
  size_t most_means_ = 0;
  bool is_gated_ = false;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_BRANCH_CHECK_H_

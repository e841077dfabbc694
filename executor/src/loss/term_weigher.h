// Weighs a loss whose terms divide by different things, such as a cross entropy
// over padded labels beside a mean over rows. No one weight of a microbatch is
// right for those, so the backward starts from each term with its own.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_TERM_WEIGHER_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_TERM_WEIGHER_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "executor/src/agreement/audit.h"
#include "executor/src/loss/branch_check.h"
#include "executor/src/loss/divisors.h"
#include "executor/src/loss/loss_call.h"
#include "executor/src/loss/term_watch.h"
#include "executor/src/loss/weigher.h"
#include "executor/src/run/call.h"

namespace pipeloom::internal {

class Extras;

// A loss as the sum of what is weighed alike. What is no mean has no name, and
// is weighed by the rows.
struct Parts {
  std::vector<std::string> names;
  // A float64 for each.
  at::Tensor values;
};

// It is for the last stage's rank. Methods may throw what libtorch throws.
class TermWeigher {
 public:
  TermWeigher(int num_replicas, Weigher& weigher, Audit& audit,
              c10::Device device)
      : num_replicas_(num_replicas),
        weigher_(weigher),
        audit_(audit),
        device_(device) {}

  // Whether training's losses are weighed so, and whether this call's are.
  bool is_used() const { return is_used_; }
  bool is_on() const { return is_on_; }

  // Each loss that counts goes through these two. The first of a call decides
  // is_on().
  void Read(const LossCall& seen, const Call& call);
  // Returns nothing unless is_on(). The step's loss then comes from what it
  // reports to `extras`.
  absl::StatusOr<std::optional<Parts>> Take(const LossCall& seen,
                                            Extras& extras, const Call& call);

  // Averages a tensor over the replicas, in place.
  using Average = absl::FunctionRef<absl::Status(const at::Tensor&)>;
  // After each of those, and outside the forward.
  absl::Status EndForward(const Call& call, Average average);
  // Holds a call's branches against the other replicas', if all are on and have
  // reported the same names. EndForward() does so for a step.
  absl::Status CompareReplicas(const Call& call, Average average);
  // Whether a stage on any rank has read the weigher's one weight.
  void SetIsRead(bool is_read) { is_read_ = is_read; }

  // These are for the study of that loss. The first says that something of the
  // batch is in no mean that can be counted.
  bool has_loose_part() const { return loose_.defined(); }
  void VouchForLoosePart() { loose_.reset(); }
  // How many of its terms are of the batch, whether or not is_on().
  size_t CountOfBatch() const;
  // A trial has found a sum.
  absl::Status Abandon();
  // The loss of those `microbatches` together, with each term scaled so that
  // all are weighed by the rows.
  at::Tensor AsMeanOverRows(const std::vector<Term>& terms,
                            absl::Span<const int> microbatches);
  const std::vector<Term>& terms() const { return terms_; }

  // Of a loss that has been computed again.
  Parts PartsOf(const std::vector<Term>& terms, uint64_t first_node) const;
  // The gradient from which the backward of parts with those `names` starts.
  at::Tensor Seed(const std::vector<std::string>& names, int microbatch) const;

  // Before a step, if the replicas weigh each other. Unless all `will_meet`
  // after their first losses, the step is weighed as if it had one term.
  void AwaitReplicas(bool will_meet) {
    awaits_replicas_ = will_meet;
    stands_aside_ = !will_meet;
  }

 private:
  // What a plain mean's operand grows with.
  enum class Growth { kElements, kShiftedElements, kRows };
  // The term of one name, in all losses.
  struct Kind {
    std::optional<MaskRecipe> mask;
    Growth growth = Growth::kElements;
    // It is of weights alone.
    bool is_constant = false;

    // The rest is of one call. The first has one float64 for each microbatch,
    // and `total` is their sum, or its mean over the replicas.
    at::Tensor counts;
    at::Tensor total;
    std::optional<Divisors> divisors;
    // Each microbatch's part, if it has one.
    Tensors values;
  };
  using Kinds = std::map<std::string, Kind>;

  // It may wait for the device.
  bool HasLooseTerm(const LossCall& seen, const Call& call) const;
  bool Suits(const LossCall& seen, const Call& call) const;
  void BeginCall(const LossCall& seen, const Call& call);
  bool IsLoose(const Term& term, const LossCall& seen, const Call& call) const;
  // Null for a term that is no mean of the batch.
  const Kind* KindOf(const Term& term) const;
  bool MayLearn() const;
  void Learn(const Term& term, const LossCall& seen, const Call& call);
  double SizeOf(Growth growth, int microbatch) const;
  void Count(Kind& kind, const Call& call, double times = 1) const;
  absl::Status CheckSum(const Parts& parts, const LossCall& seen,
                        const Call& call);
  void Record(const std::vector<Term>& terms, const LossCall& seen,
              const Call& call);
  absl::Status EndCall(Extras& extras, const Call& call);
  absl::Status Pool(const Call& call, Average average);
  // Refuses what has taken the weigher's one weight for the loss's, if the
  // terms' differ from it.
  absl::Status CheckOneWeight(const Call& call);
  absl::Status RefuseOneWeightIf(const at::Tensor& differ);

  const int num_replicas_;
  Weigher& weigher_;
  Audit& audit_;
  const c10::Device device_;
  bool is_used_ = false;
  bool is_read_ = false;
  // Those that training has shown, without what is of one call.
  Kinds known_;

  // The rest is of one call.
  bool is_on_ = false;
  bool awaits_replicas_ = false;
  bool stands_aside_ = false;
  bool is_pooled_ = false;
  bool began_with_guess_ = false;
  int losses_seen_ = 0;
  bool has_ended_ = false;
  Kinds kinds_;
  BranchCheck branches_;
  at::Tensor first_loose_;
  // The size of the added losses that are weighed like the loss.
  at::Tensor added_alike_;
  // These are of the latest loss.
  const Call* call_ = nullptr;
  std::vector<Term> terms_;
  at::Tensor loose_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_TERM_WEIGHER_H_

// A replica's trials show nothing of what is alike in all its microbatches: a
// branch, a statistic over rows, or a count that is in proportion to their
// weights. So it keeps those, and the replicas must agree on them.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_REPLICA_EVIDENCE_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_REPLICA_EVIDENCE_H_

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "executor/src/loss/branch_watch.h"
#include "executor/src/loss/loss_call.h"
#include "executor/src/loss/weigher.h"

namespace pipeloom::internal {

// How much a loss's graph or operators have shown of what it divides by.
enum class Shown {
  kAll,
  // Only that it has one divisor.
  kOneDivisor,
  // That it loops over the rows, each of which may take a path of its own.
  kLoop,
  kNothing,
};

// It is of one evaluation, or of the steps since the replicas last met. Methods
// may throw what libtorch throws.
class ReplicaEvidence {
 public:
  // Each figure has one of these places, which a few may share.
  static constexpr int kRowsPlace = 0;
  static constexpr int kFirstCountPlace = 8;
  static constexpr int kPlaces = 28;
  // One number for each place that moves with all that is in it. It is negative
  // if that has differed within a call, where trials have seen it.
  using Figures = std::map<int, double>;

  struct Taken {
    Branch branch;
    bool weighs;
    bool is_zero;
  };

  // These two are for each loss, and do not wait for the device. The second is
  // for one whose terms' weigher compares their counts and branches itself.
  void Add(const LossCall& seen, Shown shown);
  void AddStatistics(const LossCall& seen);
  // After a call's last loss.
  void EndCall(const Weigher& weigher);
  void Clear() { calls_.clear(); }

  // Whether the latest call has left anything to compare.
  bool may_differ() const { return may_differ_; }
  // Of all the paths. It is empty if the host has asked nothing.
  std::optional<uint64_t> BranchDigest() const;
  bool has_figures() const;
  // Whether some loss may have a term that goes by the rows, and does not show.
  bool may_go_by_rows() const;

  // These two wait for the device. Under Basis::kSum all weigh alike.
  std::vector<std::vector<Taken>> BranchesOfCalls(Basis basis) const;
  Figures FiguresUnder(Basis basis) const;

  // An evaluation has given nothing but 0 and NaN, and shown no basis.
  bool is_blank = true;
  // Its basis has come from anything but one plain divisor.
  bool rests_on_trials = false;

 private:
  struct Loss {
    int microbatch;
    Shown shown = Shown::kAll;
    std::optional<Branch> branch;
    // It is defined beside a branch.
    at::Tensor is_zero;
    // A single float64 for some places.
    std::map<int, at::Tensor> figures;
    Totals counts = {};
  };
  struct InCall {
    // Of each loss. It waits for the device.
    std::vector<double> Weights(Basis basis) const;

    std::vector<Loss> losses;
    // If this is defined, it stands in for their counts.
    at::Tensor device_counts;
    // No mean has shown that the weigher's mask is the loss's.
    bool doubts_mask = false;
  };

  template <typename Test>
  bool AnyLoss(Test test) const;

  InCall running_;
  std::vector<InCall> calls_;
  bool may_differ_ = false;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_REPLICA_EVIDENCE_H_

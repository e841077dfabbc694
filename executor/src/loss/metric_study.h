// Finds out how a number that comes beside the loss is reduced. Its type does
// not tell: an integer may be a count or an epoch.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_METRIC_STUDY_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_METRIC_STUDY_H_

#include <array>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "executor/src/agreement/audit.h"
#include "executor/src/gradients/account.h"
#include "executor/src/loss/extras.h"
#include "executor/src/loss/loss_call.h"
#include "executor/src/loss/loss_trial.h"
#include "executor/src/loss/metric_tally.h"
#include "executor/src/loss/weigher.h"
#include "executor/src/run/call.h"
#include "pipeloom/executor/options.h"

namespace pipeloom::internal {

// It reads each metric's operators. It also tries the function on pairs of
// microbatches, which waits for the device: in the first call, the second, the
// fourth and so on, in the first whose microbatches are known to weigh
// differently, and when a metric is first seen or first leaves 0. One pair is
// tried for each metric that the operators leave in doubt in a call. Training
// and evaluation are studied apart.
class MetricStudy {
 public:
  MetricStudy(const ExecutorOptions& options, bool has_peers,
              const Weigher& weigher, Account& account, Audit& audit,
              c10::Device device);

  // Whether it needs an OpWatch of the loss function, and of the last stage.
  bool Watches(const Call& call) const;
  bool WatchesStage(const Call& call) const {
    return Watches(call) && stage_gives_a_number_;
  }
  // `returned` came with `seen.loss`.
  absl::Status Observe(ReturnedMetrics returned, const LossCall& seen,
                       const Call& call);
  // For one that another replica has.
  void Include(const std::string& name, const Call& call) {
    by_microbatch_[name].resize(call.active);
  }
  // Of the running call's metrics.
  std::vector<std::string> Names() const;
  // Gives their tallies in that order, if there are any.
  at::Tensor EndCall(const Call& call);
  // For MetricValues::is_in_doubt of the metrics with those `names`. It
  // does not wait for the device.
  void NoteDoubts(const std::vector<std::string>& names,
                  const at::Tensor& is_in_doubt, const Call& call);

 private:
  struct Finding : MetricFacts {
    bool is_open() const { return may_be[kAsSum] && is_mean(); }
    bool is_mean() const {
      return may_be[kAsOwnMean] || may_be[kByRows] || may_be[kLikeTheLoss];
    }
    bool is_refused() const { return !may_be[kAsSum] && !is_mean(); }
    // Takes in what the operators show of these, and returns them as read.
    MetricSeries Learn(std::vector<Returned> parts,
                       const std::vector<double>& rows);

    ItemMatcher matcher;
    bool has_been_tried = false;
    bool has_been_in_doubt = false;
  };
  struct Mode {
    std::map<std::string, Finding> findings;
    uint64_t call = 1;
    bool has_been_uneven = false;
  };

  Mode& ModeOf(const Call& call) { return modes_[call.training ? 1 : 0]; }
  bool WantsTrial(const ReturnedMetrics& returned, const Call& call);
  bool IsInDoubt(const std::string& name, int microbatch, const Call& call);
  absl::Status Try(const LossCall& seen,
                   std::initializer_list<LossTrial::Partner> partners,
                   const Call& call);
  absl::Status Judge(const std::string& name, const TrialResult& result,
                     const Call& call);
  // For one that no trial can show.
  absl::Status Read(const std::string& name, const Returned& metric,
                    int microbatch, const Call& call);
  absl::Status Refuse(const std::string& name, const std::string& why,
                      bool may_fail) const;

  const bool has_peers_;
  const bool studies_;
  const Weigher& weigher_;
  Account& account_;
  Audit& audit_;
  const c10::Device device_;
  LossTrial trial_;
  // By whether the call trains.
  std::array<Mode, 2> modes_;
  bool stage_gives_a_number_ = true;

  // The rest is of one call.
  bool tries_this_call_ = false;
  std::set<std::string> tried_doubts_;
  std::map<std::string, std::vector<Returned>> by_microbatch_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_METRIC_STUDY_H_

// Finds out how a number that comes beside the loss is reduced. Its type does
// not tell: an integer may be a count or an epoch.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_METRIC_STUDY_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_METRIC_STUDY_H_

#include <array>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "executor/src/gradients/account.h"
#include "executor/src/loss/extras.h"
#include "executor/src/loss/loss_call.h"
#include "executor/src/loss/loss_trial.h"
#include "executor/src/loss/returned_metrics.h"
#include "executor/src/loss/weigher.h"
#include "executor/src/run/call.h"
#include "pipeloom/executor/options.h"

namespace pipeloom::internal {

// It reads each metric's operators. It also tries the function on pairs of
// microbatches, which waits for the device: in the first call, the second, the
// fourth and so on, in the first whose microbatches are known to weigh
// differently, and when a metric is first seen or first leaves 0. One pair is
// tried in any call in which the operators leave a metric in doubt. Training
// and evaluation are studied apart.
class MetricStudy {
 public:
  MetricStudy(const ExecutorOptions& options, bool has_peers,
              const Weigher& weigher, Account& account, c10::Device device);

  // Whether it needs an OpWatch of the loss function, and of the last stage.
  bool Watches(const Call& call) const;
  bool WatchesStage(const Call& call) const {
    return Watches(call) && stage_gives_a_number_;
  }
  // `returned` came with `seen.loss`.
  absl::Status Observe(ReturnedMetrics returned, const LossCall& seen,
                       const Call& call);
  // Of the running call's metrics.
  std::vector<std::string> Names() const;
  // Gives their tallies in that order, if there are any.
  at::Tensor EndCall(const Call& call);

 private:
  struct Finding {
    bool is_open() const { return may_be[kAsSum] && may_be[kLikeTheLoss]; }
    // Takes in what the operators show of these, and returns them as read.
    MetricSeries Learn(std::vector<Returned> parts);
    bool is_refused() const { return may_be == decltype(may_be){}; }

    std::array<bool, kNumWays> may_be = {true, true, true};
    // Its operators have shown a mean, or they or its type suggest a sum.
    bool divides = false;
    bool seems_sum = false;
    bool has_been_tried = false;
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
  Doubts DoubtsOf(const Finding& finding) const;

  const bool has_peers_;
  const bool studies_;
  const Weigher& weigher_;
  Account& account_;
  const c10::Device device_;
  LossTrial trial_;
  // By whether the call trains.
  std::array<Mode, 2> modes_;
  bool stage_gives_a_number_ = true;

  // The rest is of one call.
  bool tries_this_call_ = false;
  bool has_tried_a_doubt_ = false;
  std::map<std::string, std::vector<Returned>> by_microbatch_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_METRIC_STUDY_H_

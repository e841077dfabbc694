// Finds out whether a number that the loss function gives beside the loss is a
// mean or a sum. Its type does not tell: an integer may be a count or an epoch.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_METRIC_STUDY_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_METRIC_STUDY_H_

#include <array>
#include <cstdint>
#include <map>
#include <string>

#include "absl/status/status.h"
#include "executor/src/gradients/account.h"
#include "executor/src/loss/extras.h"
#include "executor/src/loss/loss_study.h"
#include "executor/src/loss/loss_trial.h"
#include "executor/src/loss/weigher.h"
#include "executor/src/run/call.h"
#include "pipeloom/executor/options.h"

namespace pipeloom::internal {

// It tries the function on pairs of microbatches, which waits for the device:
// in the first call, the second, the fourth and so on, in the first whose
// microbatches are known to weigh differently, and when a metric is first seen
// or first leaves 0. Training and evaluation are studied apart.
class MetricStudy {
 public:
  MetricStudy(const ExecutorOptions& options, bool has_peers,
              const Weigher& weigher, Account& account);

  // `returned` came with `seen.loss`.
  absl::Status Observe(const NamedNumbers& returned, const LossCall& seen,
                       const Call& call);
  Metrics::Doubts DoubtsOf(const std::string& name, const Call& call) const;
  void EndCall(const Call& call);

 private:
  struct Finding {
    bool may_be_mean = true;
    bool may_be_sum = true;
    // It has been a whole number so far.
    bool is_integer = true;
  };
  struct Mode {
    std::map<std::string, Finding> findings;
    uint64_t call = 1;
    bool has_been_uneven = false;
  };

  bool WantsTrial(const NamedNumbers& returned, const Call& call);
  absl::Status Judge(const std::string& name, const TrialResult& result,
                     const Call& call);
  absl::Status Refuse(const std::string& name, const std::string& why) const;

  const bool studies_;
  const Weigher& weigher_;
  Account& account_;
  LossTrial trial_;
  // By whether the call trains.
  std::array<Mode, 2> modes_;
  bool tries_this_call_ = false;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_METRIC_STUDY_H_

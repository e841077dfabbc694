// Finds out whether a number that the loss function gives beside the loss is a
// mean or a sum. Its type does not tell: an integer may be a count or an epoch.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_METRIC_STUDY_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_METRIC_STUDY_H_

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
// throughout the call in which a metric first appears, and again when one that
// has always been 0 no longer is.
class MetricStudy {
 public:
  MetricStudy(const ExecutorOptions& options, bool has_peers,
              const Weigher& weigher, Account& account);

  // `returned` came with `seen.loss`.
  absl::Status Observe(const NamedNumbers& returned, const LossCall& seen,
                       const Call& call);
  MetricReduction ReductionOf(const std::string& name) const;
  void EndCall();

 private:
  struct Finding {
    uint64_t first_call = 0;
    bool may_be_mean = true;
    bool may_be_sum = true;
    // It has been a whole number so far.
    bool is_integer = true;
  };

  bool WantsTrial(const Finding& finding, const at::Tensor& value) const;
  absl::Status Judge(const std::string& name, const TrialResult& result,
                     const Call& call);

  const bool studies_;
  const Weigher& weigher_;
  Account& account_;
  LossTrial trial_;
  std::map<std::string, Finding> findings_;
  uint64_t calls_ = 1;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_METRIC_STUDY_H_

// The ranks of all of a model's pipelines, outside its steps.

#ifndef PIPELOOM_PIPELINE_COMPANY_H_
#define PIPELOOM_PIPELINE_COMPANY_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeloom/executor/executor.h"

namespace pipeloom {

// Every rank makes the same calls in the same order.
class Company {
 public:
  // Either transport may be null, for a group of one.
  static absl::StatusOr<std::unique_ptr<Company>> Create(
      const std::shared_ptr<Transport>& pipeline,
      const std::shared_ptr<Transport>& replicas,
      std::chrono::milliseconds timeout);

  int rank() const { return ranks_ ? ranks_->transport().rank() : 0; }
  int num_ranks() const { return ranks_ ? ranks_->transport().size() : 1; }
  int replica() const { return replicas_ ? replicas_->transport().rank() : 0; }
  int num_replicas() const {
    return replicas_ ? replicas_->transport().size() : 1;
  }
  bool leads() const { return rank() == 0 && replica() == 0; }

  // Returns every rank's `own`, pipeline by pipeline. If any is an error, all
  // return the first, and the transports stay fit for use.
  absl::StatusOr<std::vector<std::string>> Gather(
      const absl::StatusOr<std::string>& own);
  absl::Status Agree(const absl::Status& own);

  // The milliseconds that a message of that size takes from a rank to the next,
  // on average. It is right on rank 0.
  absl::StatusOr<double> TimeMessage(int64_t bytes);

  // Safe from any thread.
  void Abort(const absl::Status& reason);

 private:
  Company() = default;

  // Executors with nothing to compute, for their watchdogs.
  std::unique_ptr<Executor> ranks_;
  std::unique_ptr<Executor> replicas_;
  int64_t message_elements_ = 1;
};

}  // namespace pipeloom

#endif  // PIPELOOM_PIPELINE_COMPANY_H_

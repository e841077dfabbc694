// A call's loss and metrics, from the microbatches to every rank that wants
// them.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_OUTCOME_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_OUTCOME_H_

#include <map>
#include <string>

#include "executor/src/loss/extras.h"
#include "executor/src/loss/weigher.h"
#include "executor/src/run/call.h"

namespace pipeloom::internal {

class CallOutcome {
 public:
  CallOutcome(const Weigher& weigher, c10::Device device)
      : weigher_(weigher), device_(device) {}

  Metrics& metrics() { return metrics_; }

  // Reduces the microbatches' losses and metrics, on the last stage's rank.
  void Reduce(Call& call);
  // The metrics' keys, each on a line. Other ranks are to be given the last
  // stage's.
  std::string& names() { return names_; }
  // What the replicas, and then the ranks of the pipeline, are to sum in place.
  const at::Tensor& Buffer(const Call& call);
  // Fills in the call's result, from that buffer if there is one.
  void Finish(Call& call);

  void Clear();

 private:
  const Weigher& weigher_;
  const c10::Device device_;
  Metrics metrics_;
  std::map<std::string, at::Tensor> reduced_;
  std::string names_;
  // The mass, whether the loss is a total, the loss and the metrics. Means are
  // multiplied by the mass.
  at::Tensor buffer_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_OUTCOME_H_

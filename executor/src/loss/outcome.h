// A call's loss and metrics, from the microbatches to every rank that wants
// them.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_OUTCOME_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_OUTCOME_H_

#include <map>
#include <set>
#include <string>
#include <vector>

#include "executor/src/loss/extras.h"
#include "executor/src/loss/metric_study.h"
#include "executor/src/loss/weigher.h"
#include "executor/src/run/call.h"

namespace pipeloom::internal {

class CallOutcome {
 public:
  CallOutcome(const Weigher& weigher, MetricStudy& study, c10::Device device)
      : weigher_(weigher), study_(study), device_(device) {}

  Metrics& metrics() { return metrics_; }

  // The keys of the metrics so far, each on a line.
  std::string Keys() const;
  // Takes those of all replicas' `keys` that are of returned metrics for ones
  // that every microbatch here has left out. It returns the rest's names.
  std::vector<std::string> Include(const std::set<std::string>& keys,
                                   const Call& call);
  // Reduces the microbatches' losses and metrics, on the last stage's rank.
  void Reduce(Call& call);
  // Their keys. Other ranks are to be given the last stage's.
  std::string& names() { return names_; }
  // What the replicas, and then the ranks of the pipeline, are to sum in place.
  const at::Tensor& Buffer(const Call& call);
  // Fills in the call's result, from that buffer if there is one.
  void Finish(Call& call);

  void Clear();

 private:
  const Weigher& weigher_;
  MetricStudy& study_;
  const c10::Device device_;
  Metrics metrics_;
  std::map<std::string, at::Tensor> reduced_;
  // Of the returned metrics.
  at::Tensor tallies_;
  std::string names_;
  // The mass, whether the loss is a total, the loss, the reported metrics and
  // the tallies. Means are multiplied by the mass.
  at::Tensor buffer_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_OUTCOME_H_

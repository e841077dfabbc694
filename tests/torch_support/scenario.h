// A model and some steps of training, run both on a pipeline and unpipelined.

#ifndef PIPELOOM_TESTS_TORCH_SUPPORT_SCENARIO_H_
#define PIPELOOM_TESTS_TORCH_SUPPORT_SCENARIO_H_

#include <ATen/core/Tensor.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "pipeloom/executor/executor.h"
#include "tests/torch_support/cluster.h"

namespace pipeloom::test {

// The width of the default model and its data.
inline constexpr int64_t kWidth = 4;

// Normal float64 numbers that depend only on `name`.
at::Tensor Random(const std::string& name, at::IntArrayRef sizes);

// Makes one stage. Weights depend only on their names, so that every build of a
// model starts alike.
class StageBuilder {
 public:
  // For the unpipelined model, `shared` lets tied weights be one tensor.
  StageBuilder(int index, int count, c10::Device device,
               std::map<std::string, at::Tensor>* shared)
      : stage{.index = index},
        count_(count),
        device_(device),
        shared_(shared) {}

  int index() const { return stage.index; }
  int count() const { return count_; }
  bool first() const { return index() == 0; }
  bool last() const { return index() == count_ - 1; }
  // The stage to give a feature that needs a neighbour on both sides, if any
  // has.
  bool middle() const { return index() == count_ / 2; }
  c10::Device device() const { return device_; }

  at::Tensor Weight(const std::string& name = "w",
                    at::IntArrayRef sizes = {kWidth, kWidth},
                    c10::ScalarType dtype = at::kDouble);
  at::Tensor Tied(const std::string& name,
                  at::IntArrayRef sizes = {kWidth, kWidth});

  Stage stage;
  // By "STAGE.NAME".
  std::map<std::string, at::Tensor> weights;

 private:
  int count_;
  c10::Device device_;
  std::map<std::string, at::Tensor>* shared_;
};

// tanh(x w + b)
void DenseStage(StageBuilder& builder);
at::Tensor MeanSquaredError(const at::Tensor& output, const at::Tensor& target);
// Inputs and targets of `sizes`, followed by kWidth.
Batch RandomBatch(const std::string& name, std::vector<int64_t> sizes);

// One call of the executor.
struct Op {
  // For each replica: a whole batch, or else its microbatches.
  std::vector<Batch> batch;
  std::vector<std::vector<Batch>> microbatches;
  StepOptions options;
  bool evaluate = false;
  // Afterwards, take an optimiser step and drop the gradients.
  bool optimise = true;
};

// Three optimiser steps on random batches of `rows`.
std::vector<Op> ThreeSteps(int64_t rows, int replicas = 1);

struct Scenario {
  Schedule schedule;
  std::function<void(StageBuilder&)> build = DenseStage;
  // The harness fills in the transports.
  ExecutorOptions options = {.loss = MeanSquaredError};
  std::vector<Op> ops;
  // Pipeline r is on ranks r, r + replicas, ...
  int replicas = 1;
  // False leaves the pipelines independent of each other.
  bool data_parallel = true;
  // Optional, on each rank's thread: before the first op, and after each.
  std::function<void(Executor&)> on_start;
  std::function<void(Executor&, int op, const StepResult&)> on_result;
};

// A scenario of the default model: three steps on the schedule of that name.
Scenario DefaultScenario(const std::string& schedule);

struct Outcome {
  // On the CPU, by "op OP, replica R: WHAT": losses, norms, outputs, and each
  // weight with its gradient.
  std::map<std::string, at::Tensor> values;
  // For each rank of the cluster, its first error.
  std::vector<absl::Status> statuses;
};

Outcome RunPipelined(const Scenario& scenario, const Cluster& cluster);
// Plain autograd on the CPU: one graph and one backward for each op.
Outcome RunUnpipelined(const Scenario& scenario);

// Succeeds if no rank failed and all values agree.
testing::AssertionResult Agree(const Outcome& actual, const Outcome& expected,
                               double tolerance = 1e-10);
// Runs both, and checks the cluster too.
testing::AssertionResult MatchesUnpipelined(
    const Scenario& scenario, const Cluster& cluster = LocalCluster(),
    double tolerance = 1e-10);

}  // namespace pipeloom::test

#endif  // PIPELOOM_TESTS_TORCH_SUPPORT_SCENARIO_H_

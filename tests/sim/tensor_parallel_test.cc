// Two pipeline ranks by two tensor-parallel ranks, whose stages all-reduce on a
// communicator of their own in F, in I and in W.

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/generate.h"
#include "pipeloom/schedules/registry.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"
#include "tests/torch_support/scenario.h"
#include "tests/torch_support/sim_cluster.h"
#include "tests/torch_support/tensors.h"

namespace pipeloom::test {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// A stage's own all-reduce, in the order of the current stream.
at::Tensor Sum(Transport& group, const at::Tensor& part) {
  at::Tensor sum = part.clone(at::MemoryFormat::Contiguous);
  const c10::Stream current =
      c10::impl::VirtualGuardImpl(sum.device().type()).getStream(sum.device());
  c10::Event event(sum.device().type());
  event.record(current);
  event.block(*group.stream());
  Must(group.AllReduce(sum, {0, 1}));
  event.record(*group.stream());
  event.block(current);
  return sum;
}

// Sums either the value or its gradient over the group.
struct Reduce : torch::autograd::Function<Reduce> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x,
                            Transport* group, bool value) {
    context->saved_data["group"] =
        reinterpret_cast<int64_t>(value ? nullptr : group);
    return value ? Sum(*group, x) : x.clone();
  }
  static variable_list backward(AutogradContext* context, variable_list grads) {
    auto* group =
        reinterpret_cast<Transport*>(context->saved_data["group"].toInt());
    return {group ? Sum(*group, grads[0]) : grads[0], {}, {}};
  }
};

// tanh(scale * x up) down, with the hidden units split over `group`. With no
// group it is the whole stage.
Stage MakeStage(int index, c10::Device device, Transport* group) {
  const auto weight = [&](const char* name, int split_dimension) {
    at::Tensor whole =
        Random(absl::StrCat(index, name), {kWidth, kWidth}) * 0.6;
    if (split_dimension < 0) whole = whole[0][0];
    if (group && split_dimension >= 0) {
      whole = whole.chunk(2, split_dimension)[group->rank()];
    }
    return whole.contiguous().to(device).set_requires_grad(true);
  };
  const Tensors w = {weight("up", 1), weight("down", 0), weight("scale", -1)};
  const auto reduce = [group](const at::Tensor& x, bool value) {
    return group ? Reduce::apply(x, group, value) : x;
  };
  return {.index = index,
          .forward =
              [=](const at::Tensor& x) {
                const at::Tensor up = reduce(x, false).mm(w[0]);
                return reduce((up * reduce(w[2], false)).tanh().mm(w[1]), true);
              },
          .parameters = w};
}

struct Job {
  Schedule schedule;
  // After the one that learns the shapes.
  int steps = 1;
  Batch batch = RandomBatch("batch", {schedule.num_microbatches});
  std::vector<Stage> reference;
  double squared_norm = 0;
  // Called on one rank before each of `steps`.
  std::function<void(int step)> before_step = [](int) {};
};

// The reference gets the gradients of all steps.
Job MakeJob(const std::string& name, int steps = 1) {
  Job job = {Must(LoadSchedule(name)), steps};
  at::Tensor x = job.batch.inputs[0];
  for (int index = 0; index < job.schedule.num_stages(); ++index) {
    job.reference.push_back(MakeStage(index, at::kCPU, nullptr));
    x = job.reference.back().forward({x}, {})[0];
  }
  ((1 + steps) * MeanSquaredError(x, job.batch.targets[0])).backward();
  for (const Stage& stage : job.reference) {
    for (const at::Tensor& weight : stage.parameters) {
      job.squared_norm += weight.grad().square().sum().item<double>();
    }
  }
  return job;
}

absl::Status RunRank(const Job& job, const std::shared_ptr<Transport>& pipeline,
                     const std::shared_ptr<Transport>& group, bool declare) {
  const c10::Device device = pipeline->device();
  std::vector<Stage> stages;
  ShardGroup shards = {group};
  for (int index : StagesOfRank(job.schedule.placement, pipeline->rank())) {
    stages.push_back(MakeStage(index, device, group.get()));
    shards.replicated.push_back(stages.back().parameters[2]);
  }
  ExecutorOptions options = {.loss = MeanSquaredError, .transport = pipeline};
  if (declare) options.shard_groups = {shards};
  PIPELOOM_ASSIGN_OR_RETURN(const auto executor,
                            Executor::Create(job.schedule, stages, options));
  const Batch batch = {{job.batch.inputs[0].to(device)},
                       {job.batch.targets[0].to(device)}};
  PIPELOOM_RETURN_IF_ERROR(executor->Step(batch).status());
  StepResult result;
  for (int step = 0; step < job.steps; ++step) {
    if (pipeline->rank() == 0 && group->rank() == 0) job.before_step(step);
    StepOptions last;
    if (step + 1 == job.steps) last.max_grad_norm = INFINITY;
    PIPELOOM_ASSIGN_OR_RETURN(result, executor->Step(batch, last));
  }
  PIPELOOM_RETURN_IF_ERROR(executor->Synchronize());
  if (!declare) return absl::OkStatus();
  EXPECT_NEAR(result.grad_norm.square().item<double>(), job.squared_norm,
              1e-10 * job.squared_norm);
  for (const Stage& stage : stages) {
    const Tensors& whole = job.reference[stage.index].parameters;
    const Tensors& mine = stage.parameters;
    EXPECT_TRUE(
        Near(mine[0].grad(), whole[0].grad().chunk(2, 1)[group->rank()]));
    EXPECT_TRUE(
        Near(mine[1].grad(), whole[1].grad().chunk(2, 0)[group->rank()]));
    EXPECT_TRUE(Near(mine[2].grad(), whole[2].grad()));
  }
  return absl::OkStatus();
}

// Device 2 * p + t has pipeline rank p of `jobs[t]`.
std::vector<absl::Status> RunAll(const Cluster& cluster,
                                 const std::vector<const Job*>& jobs,
                                 bool declare = true) {
  Transports pipelines[] = {cluster.make_group({0, 2}),
                            cluster.make_group({1, 3})};
  Transports groups[] = {cluster.make_group({0, 1}),
                         cluster.make_group({2, 3})};
  std::vector<absl::Status> statuses(4);
  OnThreads(4, [&](int device) {
    const auto pipeline = std::move(pipelines[device % 2][device / 2]);
    const auto group = std::move(groups[device / 2][device % 2]);
    statuses[device] = RunRank(*jobs[device % 2], pipeline, group, declare);
  });
  return statuses;
}

std::vector<std::string> TrainingSchedules() {
  std::vector<std::string> names;
  for (const Generator* generator : Registry::Global().List()) {
    if (!generator->forward_only) names.push_back(generator->name);
  }
  return names;
}

class EveryScheduleTest : public testing::TestWithParam<std::string> {};

TEST_P(EveryScheduleTest, TrainsWithNoRaceAndNoHang) {
  Job job =
      MakeJob(GetParam() + ":p=2,m=3", std::min(Seeds(4), kSeedsPerStart));
  // Without the implicit launch order, a fence keeps the messages apart.
  for (int run = 0; run / 2 * job.steps < Seeds(4); ++run) {
    const uint64_t seed = run / 2 * job.steps + GetParam().size();
    SCOPED_TRACE(absl::StrCat("from seed ", seed));
    sim::Machine machine(
        {.devices = 4, .seed = seed, .implicit_launch_order = run % 2 == 0});
    job.before_step = [&](int step) { machine.Reseed(seed + step); };
    const Cluster cluster =
        ClusterOn(machine, seed % 2 == 0 ? Wire::kNccl : Wire::kC10d);
    EXPECT_THAT(RunAll(cluster, {&job, &job}), testing::Each(absl::OkStatus()));
    ASSERT_OK(cluster.check());
  }
}

INSTANTIATE_TEST_SUITE_P(, EveryScheduleTest,
                         testing::ValuesIn(TrainingSchedules()));

TEST(TensorParallelTest, AGroupThatIsNotDeclaredGetsNoFence) {
  const Job job = MakeJob("1f1b:p=2,m=3");
  sim::Machine machine({.devices = 4});
  RunAll(ClusterOn(machine), {&job, &job}, /*declare=*/false);
  EXPECT_THAT(machine.Check(), FailsWith("two communicators have unordered"));
}

TEST(TensorParallelTest, IsRefusedIfThePeersRunDifferentPlans) {
  const Job one = MakeJob("1f1b:p=2,m=3");
  const Job other = MakeJob("gpipe:p=2,m=3");
  sim::Machine machine({.devices = 4, .implicit_launch_order = true});
  const std::vector<absl::Status> statuses =
      RunAll(ClusterOn(machine), {&one, &other});
  EXPECT_THAT(statuses, testing::Each(testing::Ne(absl::OkStatus())));
  EXPECT_THAT(
      statuses,
      testing::Contains(FailsWith("shard group 0 disagree on the schedule")));
}

}  // namespace
}  // namespace pipeloom::test

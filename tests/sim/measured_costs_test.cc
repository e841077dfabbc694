// The executor times its first steps, and all its ranks then switch Plans.

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "pipeloom/executor/transports/local.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"
#include "tests/torch_support/scenario.h"
#include "tests/torch_support/sim_cluster.h"
#include "tests/torch_support/small_job.h"

namespace pipeloom::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::SizeIs;

// What the ranks had after one op.
struct Seen {
  std::set<uint64_t> digests;
  std::optional<Costs> costs;
  int buffers = 0;
};

// On the streams' clock, a forward of stage s takes `slowness(replica, s)`.
struct Job {
  explicit Job(const std::string& schedule, int steps = 6, int replicas = 1)
      : scenario(DefaultScenario(schedule)) {
    scenario.replicas = replicas;
    scenario.ops = ThreeSteps(scenario.schedule.num_microbatches, replicas);
    scenario.ops.resize(steps, scenario.ops[1]);
  }

  std::vector<Seen> Run(sim::MachineOptions options = {},
                        Wire wire = Wire::kNccl) {
    options.devices = scenario.schedule.num_ranks() * scenario.replicas;
    options.operator_time = 0;
    options.transfer_time = 0.25;
    options.buffered_sends = false;
    sim::Machine machine(options);
    scenario.on_start = [&](Executor& executor) {
      executor.hooks().AddPre([&](const HookEvent& event) {
        if (event.kind != HookKind::kCompute) return absl::OkStatus();
        const Action& action = event.action;
        sim::LaunchTimedKernel(event.stream->device(),
                               action.kind == ActionKind::kForward
                                   ? slowness(executor.replica(), action.stage)
                                   : 1);
        return absl::OkStatus();
      });
    };
    std::vector<Seen> seen(scenario.ops.size());
    std::mutex mutex;
    scenario.on_result = [&](Executor& executor, int op, const StepResult&) {
      const std::lock_guard lock(mutex);
      seen[op].digests.insert(Digest(executor.plan()));
      seen[op].costs = executor.measured_costs();
      seen[op].buffers = MostBuffers(executor.plan());
      if (op == measure_again_after) executor.MeasureCosts();
    };
    EXPECT_TRUE(MatchesUnpipelined(scenario, ClusterOn(machine, wire)));
    for (const Seen& each : seen) EXPECT_THAT(each.digests, SizeIs(1));
    return seen;
  }

  Scenario scenario;
  std::function<double(int replica, int stage)> slowness = [](int, int stage) {
    return stage == 1 ? 8 : 1;
  };
  int measure_again_after = kNone;
};

// The ops after which the Plan was another than before.
std::vector<int> Switches(const std::vector<Seen>& seen) {
  std::vector<int> ops;
  for (int op = 1; op < seen.size(); ++op) {
    if (seen[op].digests != seen[op - 1].digests) ops.push_back(op);
  }
  return ops;
}

TEST(MeasuredCostsTest, AllRanksSwitchOnceAndResultsDoNotChange) {
  for (uint64_t seed = 0; seed < Seeds(8); ++seed) {
    SCOPED_TRACE(seed);
    Job job(seed % 3 == 0 ? "zb-v:p=3,m=6" : "1f1b:p=3,m=6");
    if (seed / 4 % 2 == 1) job.scenario.options.shapes = Shapes::kDynamic;
    const std::vector<Seen> seen =
        job.Run({.seed = seed, .implicit_launch_order = seed % 2 == 1},
                seed / 2 % 2 == 0 ? Wire::kNccl : Wire::kC10d);
    EXPECT_THAT(Switches(seen), ElementsAre(3));
    EXPECT_FALSE(seen[2].costs);
    const Costs costs = seen[3].costs.value_or(Costs());
    EXPECT_NEAR(costs.forward[0], 1, 1e-3);
    EXPECT_NEAR(costs.forward[1], 8, 1e-3);
    EXPECT_NEAR(costs.comm, 0.25, 1e-3);
  }
}

TEST(MeasuredCostsTest, ReplicasTakeTheSlowestOfTheirTimes) {
  Job job("1f1b:p=2,m=4", 5, /*replicas=*/2);
  job.slowness = [](int replica, int stage) {
    return replica == stage ? 3 + stage : 1;
  };
  const Costs costs = job.Run().back().costs.value_or(Costs());
  EXPECT_NEAR(costs.forward[0], 3, 1e-3);
  EXPECT_NEAR(costs.forward[1], 4, 1e-3);
}

// Runs two pipelines of two ranks. `couple` is given each rank's group with its
// twin, and `train` its replica's number. Returns what each rank has measured.
std::array<std::optional<Costs>, 4> RunTwins(
    const std::string& schedule, bool twins_on_host,
    const std::function<void(ExecutorOptions&, std::shared_ptr<Transport>)>&
        couple,
    const std::function<void(SmallRank&, int)>& train) {
  sim::Machine machine({.devices = 4, .operator_time = 0});
  const Cluster cluster = ClusterOn(machine, Wire::kNccl);
  std::array pipelines = {cluster.make_group({0, 1}),
                          cluster.make_group({2, 3})};
  std::array<Transports, 2> twins;
  for (int rank = 0; rank < 2; ++rank) {
    twins[rank] = twins_on_host ? MakeLocalTransports(2)
                                : cluster.make_group({rank, rank + 2});
  }
  std::array<std::optional<Costs>, 4> costs;
  OnThreads(4, [&](int global) {
    const int replica = global / 2;
    ExecutorOptions options = {
        .transport = std::move(pipelines[replica][global % 2]), .job_size = 4};
    couple(options, std::move(twins[global % 2][replica]));
    SmallRank job(schedule, std::move(options),
                  [&](at::Tensor y, const StageContext&) {
                    sim::LaunchTimedKernel(y.device(), 1 + replica);
                    return y;
                  });
    train(job, replica);
    EXPECT_OK(job.executor().Synchronize());
    costs[global] = job.executor().measured_costs();
  });
  EXPECT_OK(cluster.check());
  return costs;
}

void AsReplicas(ExecutorOptions& options, std::shared_ptr<Transport> twins) {
  options.data_parallel = std::move(twins);
}

TEST(MeasuredCostsTest, GroupsThatOnlyReducePoolTheirTimesToo) {
  for (const bool on_host : {false, true}) {
    for (const std::optional<Costs>&costs : RunTwins(
             "1f1b:p=2,m=2", on_host,
             [](ExecutorOptions& options, std::shared_ptr<Transport> twins) {
               options.stage_groups = {
                   {.transport = std::move(twins), .only_reduces = true}};
             },
             [](SmallRank& job, int) { EXPECT_OK(job.Steps(4)); })) {
      EXPECT_NEAR(costs.value_or(Costs()).forward[0], 2, 1e-3);
    }
  }
}

TEST(MeasuredCostsTest, ReplicasSwitchTogetherWhateverElseTheyCall) {
  const auto train = [](SmallRank& job, int replica) {
    for (int step = 0; step < 4; ++step) {
      EXPECT_FALSE(job.executor().measured_costs());
      if (replica == 0) job.executor().ForgetShapes();
      if (replica == 1) {
        EXPECT_OK(job.executor()
                      .Step(job.batch, {.reduce_gradients = false})
                      .status());
      }
      EXPECT_OK(job.Steps(1));
    }
  };
  EXPECT_THAT(RunTwins("1f1b:p=2,m=2", false, AsReplicas, train),
              Each(testing::Ne(std::nullopt)));
}

TEST(MeasuredCostsTest, ReplicasThatOnlyInferNeedNotKeepInStep) {
  EXPECT_THAT(RunTwins("inference:p=2,m=2", false, AsReplicas,
                       [](SmallRank& job, int replica) {
                         EXPECT_OK(job.Steps(2 + 3 * replica));
                       }),
              Each(std::nullopt));
}

TEST(MeasuredCostsTest, OneReplicaOfAGroupThatOnlyReducesMayInferAlone) {
  const Transports twins = MakeLocalTransports(2);
  SmallRank job(
      "inference:p=1,m=2",
      {.transport = MakeLocalTransports(1)[0],
       .stage_groups = {{.transport = twins[0], .only_reduces = true}},
       .timeout = std::chrono::seconds(20),
       .first_step_timeout = std::chrono::seconds(20)});
  EXPECT_OK(job.Steps(5));
}

TEST(MeasuredCostsTest, StepsInWhichAStageSkipsItsReductionAreNotCounted) {
  const auto couple = [](ExecutorOptions& options,
                         std::shared_ptr<Transport> twins) {
    options.stage_groups = {
        {.transport = std::move(twins), .only_reduces = true}};
  };
  const auto train = [](SmallRank& job, int replica) {
    // Only one rank of the pipeline need know.
    const bool knows = job.executor().transport().rank() == 1;
    for (int step = 0; step < 4; ++step) {
      EXPECT_FALSE(job.executor().measured_costs());
      for (int skipped = 0; skipped < 2 * replica; ++skipped)
        EXPECT_OK(job.executor().Step(job.batch, {.stages_reduce = !knows}));
      EXPECT_OK(job.Steps(1));
    }
  };
  EXPECT_THAT(RunTwins("1f1b:p=2,m=2", false, couple, train),
              Each(testing::Ne(std::nullopt)));
}

TEST(MeasuredCostsTest, AnyLauncherMayTellOfALargerJob) {
  setenv("OMPI_COMM_WORLD_SIZE", "6", /*overwrite=*/1);
  EXPECT_FALSE(Job("1f1b:p=3,m=6", 5).Run().back().costs);
  unsetenv("OMPI_COMM_WORLD_SIZE");
}

TEST(MeasuredCostsTest, EvaluationsAreNotTimed) {
  Job job("1f1b:p=3,m=6");
  job.scenario.ops[2].evaluate = true;
  EXPECT_THAT(Switches(job.Run()), ElementsAre(4));
}

TEST(MeasuredCostsTest, GivenCostsAnOptionOrALargerJobTurnItOff) {
  for (const ExecutorOptions& options :
       {ExecutorOptions{.costs = {.comm = 0.1}},
        {.measure_costs = false},
        {.job_size = 6}}) {
    Job job("1f1b:p=3,m=6", 5);
    job.scenario.options = options;
    job.scenario.options.loss = MeanSquaredError;
    const std::vector<Seen> seen = job.Run();
    EXPECT_THAT(Switches(seen), ElementsAre());
    EXPECT_FALSE(seen.back().costs);
  }
}

TEST(MeasuredCostsTest, OneCallRepeatsIt) {
  Job job("1f1b:p=3,m=6");
  job.scenario.options.measure_costs = false;
  job.measure_again_after = 1;
  EXPECT_THAT(Switches(job.Run()), ElementsAre(4));
}

TEST(MeasuredCostsTest, TheNewPlanKeepsToTheCapOnBuffers) {
  Job job("gpipe:p=2,m=24", 5);
  const std::vector<Seen> seen = job.Run();
  EXPECT_THAT(Switches(seen), ElementsAre(3));
  // Uncapped, rank 1 would hold most of the forwards' messages at once.
  EXPECT_LE(seen.back().buffers, seen[0].buffers + kSpareBuffers);
  job.scenario.options.max_message_buffers = 3;
  EXPECT_THAT(job.Run(), Each(testing::Field(&Seen::buffers, testing::Le(3))));
}

}  // namespace
}  // namespace pipeloom::test

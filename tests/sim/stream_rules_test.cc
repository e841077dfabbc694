// What NCCL, CUDA and ProcessGroupNCCL ask of the executor beyond its Plan.

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <future>
#include <latch>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "pipeloom/executor/transports/c10d.h"
#include "pipeloom/executor/transports/nccl.h"
#include "tests/support/environment.h"
#include "tests/torch_support/scenario.h"
#include "tests/torch_support/sim_cluster.h"
#include "tests/torch_support/small_job.h"

namespace pipeloom::test {
namespace {

using std::chrono::milliseconds;

class StreamRulesTest : public testing::TestWithParam<Wire> {};

TEST_P(StreamRulesTest, LinksHaveQueuesByDefaultUnderTheImplicitLaunchOrder) {
  for (const bool implicit : {false, true}) {
    for (const bool asks_for_one : {false, true}) {
      sim::Machine machine({.devices = 3, .implicit_launch_order = implicit});
      Scenario scenario = DefaultScenario("1f1b:p=3,m=4");
      if (asks_for_one) scenario.options.streams = StreamMode::kOne;
      const bool links = implicit && !asks_for_one;
      scenario.on_start = [&](Executor& executor) {
        EXPECT_EQ(executor.streams() == StreamMode::kLink, links);
        EXPECT_EQ(LinksOfQueues(executor.plan(), 1).size(), links ? 4 : 0);
      };
      EXPECT_TRUE(MatchesUnpipelined(scenario, ClusterOn(machine, GetParam())));
    }
  }
}

TEST_P(StreamRulesTest, ALinkThatCannotConnectIsNamed) {
  sim::Machine machine({.devices = 2, .implicit_launch_order = true});
  Cluster cluster = ClusterOn(machine, GetParam());
  cluster.make_group = [&, make = cluster.make_group](const auto& ranks) {
    Transports ends = make(ranks);
    machine.FailCall(1, "ncclCommInitRank");
    return ends;
  };
  Scenario scenario = DefaultScenario("1f1b:p=2,m=2");
  const std::vector<absl::Status> statuses =
      RunPipelined(scenario, cluster).statuses;
  EXPECT_FALSE(statuses[0].ok());
  EXPECT_THAT(statuses[1],
              FailsWith("cannot connect the link from rank 0 to rank 1"));
  EXPECT_THAT(statuses[1], FailsWith("ncclCommInitRank failed"));
}

// When each rank's last action of the second step ends, after the step's start.
std::vector<double> EndsOfCompute(int64_t elements, bool links, Wire wire) {
  Scenario scenario = DefaultScenario("interleaved:p=2,m=4");
  scenario.replicas = 2;
  scenario.ops = ThreeSteps(4, 2);
  scenario.ops.resize(2);
  scenario.options.share_loss = true;
  scenario.build = [&](StageBuilder& builder) {
    builder.stage.forward = [w = builder.Weight("w", {elements})](
                                const at::Tensor& x) { return x * w.mean(); };
  };
  sim::Machine machine({.devices = 4,
                        .buffered_sends = false,
                        .implicit_launch_order = links,
                        .operator_time = 0,
                        .byte_time = 1e-3});
  std::deque<c10::Event> events;
  for (int i = 0; i < 8; ++i)
    events.emplace_back(c10::kPrivateUse1, c10::EventFlag::BACKEND_DEFAULT);
  scenario.on_start = [&](Executor& executor) {
    const int first = 4 * executor.transport().rank() + 2 * executor.replica();
    executor.hooks().AddPre([&, first](const HookEvent& event) {
      if (event.kind == HookKind::kStep) events[first].record(*event.stream);
      if (event.kind == HookKind::kCompute && IsCompute(event.action.kind)) {
        sim::LaunchTimedKernel(event.stream->device(), 1);
        events[first + 1].record(*event.stream);
      }
      return absl::OkStatus();
    });
  };
  EXPECT_TRUE(MatchesUnpipelined(scenario, ClusterOn(machine, wire)));
  machine.Settle();
  std::vector<double> ends;
  for (int i = 0; i < 8; i += 2)
    ends.push_back(events[i].elapsedTime(events[i + 1]));
  return ends;
}

TEST_P(StreamRulesTest, NoMessageWaitsForAReductionOverReplicas) {
  for (const bool links : {false, true}) {
    // The larger reduction takes as long as 80 actions.
    EXPECT_THAT(EndsOfCompute(10'000, links, GetParam()),
                testing::Pointwise(testing::DoubleNear(0.01),
                                   EndsOfCompute(1, links, GetParam())));
  }
}

TEST_P(StreamRulesTest, TheCurrentStreamMayChangeBetweenSteps) {
  for (uint64_t seed = 0; seed < Seeds(6); ++seed) {
    sim::Machine machine(
        {.devices = 2, .seed = seed, .implicit_launch_order = seed % 2 == 0});
    const Cluster cluster = ClusterOn(machine, GetParam());
    Transports ends = cluster.make_group({0, 1});
    OnThreads(2, [&](int rank) {
      SmallRank job("zb-v:p=2,m=2", {.transport = std::move(ends[rank])});
      const c10::impl::VirtualGuardImpl streams(c10::kPrivateUse1);
      for (int step = 0; step < 6; ++step) {
        const c10::StreamGuard guard(
            streams.getNewStream(machine.device(rank)));
        EXPECT_OK(job.Steps(1));
      }
      EXPECT_OK(job.executor().Synchronize());
      // Six steps of two rows, each of which adds 1.
      EXPECT_TRUE(job.weights[rank][0].grad().cpu().equal(at::full({4}, 12.0)));
    });
    EXPECT_OK(cluster.check()) << seed;
  }
}

TEST_P(StreamRulesTest, MessagesLeaveTheAllocatorAndMostBlocksAlone) {
  sim::Machine machine({.devices = 2, .implicit_launch_order = true});
  Scenario scenario = DefaultScenario("1f1b:p=2,m=4");
  int64_t at_start = 0;
  std::latch started(2);
  scenario.on_result = [&](Executor& executor, int op, const StepResult&) {
    if (op != 0) return;
    started.arrive_and_wait();
    if (executor.transport().rank() == 0)
      at_start = machine.report().recorded_frees;
  };
  EXPECT_TRUE(MatchesUnpipelined(scenario, ClusterOn(machine, GetParam())));
  EXPECT_EQ(machine.report().recorded_frees, at_start);
  EXPECT_EQ(machine.report().max_blocks, NcclOptions().max_blocks);
}

TEST_P(StreamRulesTest, OurThreadsSpoilNoCaptureAndOpenNoOtherDevice) {
  const Scratch folder;
  sim::Machine machine({.devices = 2, .timing = sim::Timing::kLate});
  const Cluster cluster = ClusterOn(machine, GetParam());
  Transports ends = cluster.make_group({0, 1});
  // No thread makes its rank's device the current one.
  OnThreads(2, [&](int rank) {
    SmallRank job("1f1b:p=2,m=2", {.transport = std::move(ends[rank]),
                                   .flight_recorder = {.folder = folder.path}});
    EXPECT_OK(job.Steps(2));
    machine.SetCapturing(rank, true);
    // The watchdog and the recorder each poll the step's events meanwhile.
    std::this_thread::sleep_for(milliseconds(400));
    machine.SetCapturing(rank, false);
  });
  EXPECT_OK(cluster.check());
  EXPECT_EQ(machine.report().stray_records, 0);

  c10::Event event(c10::kPrivateUse1);
  event.record(c10::Stream(c10::Stream::DEFAULT, machine.device(1)));
  machine.SetCapturing(1, true);
  event.query();
  EXPECT_THAT(machine.Check(), FailsWith("spoilt the capture"));
  EXPECT_EQ(machine.report().stray_records, 1);
}

INSTANTIATE_TEST_SUITE_P(, StreamRulesTest,
                         testing::Values(Wire::kNccl, Wire::kC10d),
                         [](const auto& info) {
                           return info.param == Wire::kNccl ? "Nccl" : "C10d";
                         });

TEST(C10dRulesTest, TheBackendsTimeoutNeverPassesBeforeOurs) {
  sim::Machine machine({.devices = 2});
  const Transports ends = Must(machine.C10dTransports());
  OnThreads(2, [&](int rank) {
    const auto settings = dynamic_cast<C10dTransport&>(*ends[rank])
                              .backend()
                              ->getBackendOptions();
    settings->timeout = milliseconds(7);
    SmallRank job("1f1b:p=2,m=2", {.transport = ends[rank]},
                  [&](at::Tensor y, const StageContext&) {
                    EXPECT_GT(settings->timeout,
                              ExecutorOptions().first_step_timeout);
                    return y;
                  });
    EXPECT_OK(job.Steps(2));
    EXPECT_EQ(settings->timeout, milliseconds(7));
  });
}

TEST(C10dRulesTest, AFailedStepAbortsTheStagesOwnGroups) {
  sim::Machine machine({.devices = 2, .peers_see_abort = false});
  const Transports groups = Must(machine.C10dTransports());
  OnThreads(2, [&](int rank) {
    SmallRank job("1f1b:p=1,m=2",
                  {.transport = Must(machine.C10dTransports({rank}))[0],
                   .stage_groups = {{groups[rank]}}},
                  [&](const at::Tensor&, const StageContext&) -> at::Tensor {
                    throw std::runtime_error("out of coffee");
                  });
    EXPECT_THAT(job.Steps(1), FailsWith("out of coffee"));
    EXPECT_EQ(dynamic_cast<C10dTransport&>(*groups[rank]).backend()->getError(),
              c10d::ErrorType::COMM_ERROR);
  });
}

class SlowToAbort : public c10d::Backend {
 public:
  SlowToAbort() : Backend(/*rank=*/0, /*size=*/1) {}
  // NOLINTNEXTLINE(readability-const-return-type): as c10d declares it.
  const std::string getBackendName() const override { return "slow"; }
  void abort() override {
    began = true;
    // The bound only keeps a broken transport from hanging the test.
    may_end.get_future().wait_for(std::chrono::minutes(1));
    ended = true;
  }

  std::promise<void> may_end;
  std::atomic<bool> began = false;
  std::atomic<bool> ended = false;
};

TEST(C10dRulesTest, AnAbortDoesNotWaitOutTheBackends) {
  const sim::Machine machine;
  const auto backend = c10::make_intrusive<SlowToAbort>();
  const auto end = Must(MakeC10dTransport(backend, {machine.device(0)}));
  end->Abort(absl::CancelledError("enough"));
  EXPECT_TRUE(backend->began);
  EXPECT_FALSE(backend->ended);
  EXPECT_THAT(end->Health(), FailsWith("enough"));
  backend->may_end.set_value();
}

}  // namespace
}  // namespace pipeloom::test

// Bad arguments, failing stages and stalled peers end in a clear error on every
// rank.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <latch>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "pipeloom/executor/transports/local.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/schedules/generate.h"
#include "tests/support/status.h"
#include "tests/torch_support/scenario.h"

namespace pipeloom::test {
namespace {

using std::chrono::milliseconds;
using ::testing::AllOf;
using ::testing::Each;

at::Tensor Identity(const at::Tensor& x) { return x; }

struct Arguments {
  Schedule schedule = Must(LoadSchedule("1f1b:p=2,m=2"));
  std::vector<Stage> stages;
  ExecutorOptions options = {.loss = MeanSquaredError};

  explicit Arguments(const std::shared_ptr<Transport>& transport)
      : stages{{transport->rank(), Identity}} {
    options.transport = transport;
  }
  absl::StatusOr<std::unique_ptr<Executor>> Create() const {
    return Executor::Create(schedule, stages, options);
  }
};

struct Case {
  std::function<void(Arguments&)> change;
  const char* error;
};

// The peer never calls, so any message would block.
TEST(CreateTest, RefusesItsOwnArgumentsBeforeSendingAnything) {
  const Case cases[] = {
      {[](Arguments& a) { a.schedule = {}; }, "no "},
      {[](Arguments& a) { a.schedule = Must(LoadSchedule("1f1b:p=3,m=2")); },
       "the schedule is for 3 ranks, and the local transport has 2"},
      {[](Arguments& a) { a.schedule.rows[0].pop_back(); }, "0B1"},
      {[](Arguments& a) { a.options.transport = nullptr; },
       "no transport was given"},
      {[](Arguments& a) { a.stages[0].index = 0; },
       "places stages [1] on rank 1, which was given stages [0]"},
      {[](Arguments& a) { a.stages.push_back(a.stages[0]); },
       "given stages [1, 1]"},
      {[](Arguments& a) { a.stages[0].forward = {}; },
       "stage 1 has no forward"},
      {[](Arguments& a) { a.stages[0].parameters = {at::Tensor()}; },
       "stage 1's weight 0 is undefined"},
      {[](Arguments& a) {
         a.stages[0].parameters = {at::empty({1}, at::kMeta)};
       },
       "is on meta"},
      {[](Arguments& a) { a.stages[0].routes = {{0, {}}}; },
       "which it does not feed"},
      {[](Arguments& a) { a.options.loss = {}; }, "no loss function"},
      {[](Arguments& a) { a.options.costs.comm = -1; }, "comm"},
      {[](Arguments& a) { a.options.timeout = milliseconds(0); },
       "timeout must be positive"},
      {[](Arguments& a) { a.options.data_parallel = a.options.transport; },
       "cannot also serve"},
      {[](Arguments& a) { a.options.shard_groups.resize(1); },
       "has no transport"},
      {[](Arguments& a) {
         a.options.edit_plan = [](Plan& plan) {
           plan.ranks[0].steps.pop_back();
         };
       },
       "not finished"},
      {[](Arguments& a) {
         a.options.edit_plan = [](Plan& plan) {
           plan.collectives[0].kind = CollectiveKind::kReplicaLoss;
         };
       },
       "may change a Plan's steps, but not"},
      {[](Arguments& a) {
         a.options.edit_plan = [](Plan& plan) { ++plan.num_microbatches; };
       },
       "may change a Plan's steps, but not"},
  };
  const Transports ends = MakeLocalTransports(2);
  for (const Case& c : cases) {
    Arguments arguments(ends[1]);
    c.change(arguments);
    EXPECT_THAT(arguments.Create(), FailsWith(c.error));
  }
  EXPECT_OK(ends[0]->Health());
}

TEST(HandshakeTest, NamesWhatTheRanksDisagreeOnAndLeavesTheTransportUsable) {
  const Case cases[] = {
      {[](Arguments& a) { a.schedule = Must(LoadSchedule("gpipe:p=2,m=2")); },
       "and rank 1 has gpipe:p=2,m=2"},
      {[](Arguments& a) { a.options.shapes = Shapes::kDynamic; },
       "shapes: rank 0 has static, and rank 1 has dynamic"},
      {[](Arguments& a) { a.options.share_loss = true; }, "share_loss"},
      {[](Arguments& a) { a.options.first_step = 5; }, "first_step"},
      {[](Arguments& a) { a.stages[0].tied["ta\tble"] = at::ones({3}); },
       "\"ta\tble\" is Float[2] on stage 0, and Float[3] on stage 1"},
      {[](Arguments& a) { a.stages[0].tied.clear(); },
       "only stage 0 has a tied weight named"},
  };
  const Transports ends = MakeLocalTransports(2);
  OnThreads(2, [&](int rank) {
    for (const Case& c : cases) {
      Arguments arguments(ends[rank]);
      arguments.stages[0].tied["ta\tble"] = at::ones({2});
      if (rank == 1) c.change(arguments);
      EXPECT_THAT(arguments.Create(), FailsWith(c.error));
    }
    EXPECT_OK(Arguments(ends[rank]).Create());
  });
}

TEST(HandshakeTest, ReplicasMustHaveTheSameWeights) {
  const Transports replicas = MakeLocalTransports(2);
  OnThreads(2, [&](int replica) {
    EXPECT_THAT(Executor::Create(Must(LoadSchedule("1f1b:p=1,m=1")),
                                 {{0, Identity, {at::ones({replica + 1})}}},
                                 {.loss = MeanSquaredError,
                                  .data_parallel = replicas[replica]}),
                FailsWith("disagree on weight 0: rank 0 has Float[1], and rank "
                          "1 has Float[2]"));
  });
}

TEST(HandshakeTest, TimesOutWithoutAPeer) {
  const Transports ends = MakeLocalTransports(2);
  Arguments arguments(ends[0]);
  arguments.options.timeout = arguments.options.first_step_timeout =
      milliseconds(50);
  EXPECT_THAT(arguments.Create(), FailsWith("at the start-up handshake"));
}

// Stage 1 does `misbehave` to its output for microbatch 1 of the second step.
Scenario Misbehaving(
    const std::function<at::Tensor(const at::Tensor&)>& misbehave) {
  Scenario scenario = DefaultScenario("zb-v:p=3,m=3");
  scenario.build = [=](StageBuilder& builder) {
    builder.stage.forward = [=, w = builder.Weight()](
                                const at::Tensor& x,
                                const StageContext& context) {
      const bool now =
          context.stage == 1 && context.microbatch == 1 && context.step == 1;
      return now ? misbehave(x.matmul(w)) : x.matmul(w);
    };
  };
  return scenario;
}

TEST(StepTest, EveryRankFailsWithTheCause) {
  const std::pair<at::Tensor (*)(const at::Tensor&), const char*> cases[] = {
      {[](const at::Tensor&) -> at::Tensor {
         throw std::runtime_error("no luck");
       },
       "1F1 (stage 1, microbatch 1): no luck"},
      {[](const at::Tensor&) -> at::Tensor { throw 7; },
       "1F1 (stage 1, microbatch 1): an exception"},
      {[](const at::Tensor& y) { return y.view({3}); },
       "1F1 (stage 1, microbatch 1): shape '[3]' is invalid"},
      {[](const at::Tensor& y) { return y.to_sparse(); },
       "(stage 1, microbatch 1): tensor 0 cannot be sent: it is sparse"},
      {[](const at::Tensor& y) { return y.to(at::kMeta); },
       "cannot be sent: it is on meta"},
      {[](const at::Tensor& y) { return y.narrow(0, 0, 1); },
       "tensor 0 is Double[1, 4] with a gradient and was Double[2, 4]"},
      {[](const at::Tensor& y) { return y.view({4, 2}); }, "Shapes::kDynamic"},
      {[](const at::Tensor& y) { return y.detach(); }, "shapes are static"},
      {[](const at::Tensor& y) {
         y.register_hook([](const at::Tensor&) {
           throw std::runtime_error("bad gradient");
         });
         return y;
       },
       "1I1 (stage 1, microbatch 1): bad gradient"},
  };
  for (const auto& [misbehave, error] : cases) {
    EXPECT_THAT(RunPipelined(Misbehaving(misbehave), LocalCluster()).statuses,
                Each(AllOf(FailsWith("rank 1"), FailsWith(error))));
  }
  EXPECT_THAT(RunPipelined(Misbehaving(cases[0].first), GlooCluster()).statuses,
              Each(FailsWith(cases[0].second)));
}

TEST(StepTest, RefusesBadArguments) {
  const Batch batch = RandomBatch("batch", {4});
  const auto create = [](const LossFunction& loss = MeanSquaredError,
                         Reduction reduction = Reduction::kMean) {
    return Must(Executor::Create(Must(LoadSchedule("1f1b:p=1,m=2")),
                                 {{0, Identity}},
                                 {.loss = loss, .reduction = reduction}));
  };
  EXPECT_THAT(create()->Step({}), FailsWith("missing from this rank's batch"));
  EXPECT_THAT(create()->Step({batch.inputs, {at::ones({3})}}),
              FailsWith("target 0 has 3 rows, but its input 0 has 4"));
  EXPECT_THAT(create()->StepMicrobatches({batch}),
              FailsWith("1 microbatches were given, and the schedule has 2"));
  EXPECT_THAT(create()->StepMicrobatches({batch, RandomBatch("none", {0})}),
              FailsWith("microbatch 1 has no rows"));
  EXPECT_THAT(create()->Step(batch, {.token_count = 3}),
              FailsWith("token_count"));
  EXPECT_THAT(create(MeanSquaredError, Reduction::kPerToken)->Step(batch),
              FailsWith("token_count"));
  EXPECT_THAT(create(MeanSquaredError, Reduction::kPerToken)
                  ->Step(batch, {.token_count = -1}),
              FailsWith("must not be negative"));
  EXPECT_THAT(create()->Step(batch, {.loss_scale = 0}),
              FailsWith("loss_scale is 0"));
  EXPECT_THAT(create()->Step(batch, {.max_grad_norm = -1}),
              FailsWith("max_grad_norm is -1"));
  EXPECT_THAT(
      create([](const at::Tensor& x, const at::Tensor&) {
        return x;
      })->Step(batch),
      FailsWith(
          "the loss must be one floating-point number, and is Double[2, 4]"));
  const c10::InferenceMode inference;
  EXPECT_THAT(create()->Step(batch), FailsWith("inference mode"));
  EXPECT_OK(create()->Evaluate(batch));
}

TEST(StepTest, AMeanLossDoesNotGuessTheWeightsOfUnevenMicrobatches) {
  EXPECT_THAT(RunLocalRanks(2,
                            [](const std::shared_ptr<Transport>& transport) {
                              Arguments arguments(transport);
                              arguments.options.loss = [](const Tensors& out,
                                                          const Tensors&) {
                                return out[0].mean();
                              };
                              return Must(arguments.Create())
                                  ->Step(transport->rank() == 0
                                             ? Batch{{at::ones({3})}}
                                             : Batch{})
                                  .status();
                            }),
              FailsWith("microbatches have 2 and 1 rows"));
}

TEST(StepTest, AFailedExecutorSaysSoAndANewOneWorks) {
  const Transports ends = MakeLocalTransports(2);
  OnThreads(2, [&](int rank) {
    const auto executor = Must(Arguments(ends[rank]).Create());
    EXPECT_THAT(executor->Step(RandomBatch("short", {1})),
                FailsWith("too few"));
    EXPECT_THAT(
        executor->Step(RandomBatch("fine", {2})),
        AllOf(FailsWith("the executor has failed"), FailsWith("too few")));
    EXPECT_THAT(executor->status(), FailsWith("too few"));
  });
  EXPECT_TRUE(MatchesUnpipelined(DefaultScenario("1f1b:p=2,m=2")));
}

void ExpectATimeout(const Cluster& cluster, bool peer_starts, const char* at) {
  const Transports ends = cluster.make_group({0, 1});
  std::latch ended(1);
  OnThreads(2, [&](int rank) {
    const auto executor = Must(Arguments(ends[rank]).Create());
    ASSERT_OK(executor->Step(RandomBatch("batch", {2})));
    const HookKind kind = peer_starts ? HookKind::kCompute : HookKind::kStep;
    executor->hooks().AddPre([&](const HookEvent& event) {
      if (event.kind == kind && rank == 1) ended.wait();
      if (event.kind == kind) executor->SetTimeout(milliseconds(100));
      return absl::OkStatus();
    });
    const absl::Status status =
        executor->Step(RandomBatch("batch", {2})).status();
    if (rank == 1) return;
    EXPECT_TRUE(absl::IsDeadlineExceeded(status));
    EXPECT_THAT(status, FailsWith("rank 0 timed out: it made no progress for "
                                  "0.1 s, at " +
                                  std::string(at)));
    ended.count_down();
  });
}

TEST(WatchdogTest, AStalledPeerEndsTheStepAndTheTimeoutCanBeChanged) {
  for (const Cluster& cluster : {LocalCluster(), GlooCluster()}) {
    ExpectATimeout(cluster, /*peer_starts=*/false, "the start of a step");
    ExpectATimeout(cluster, /*peer_starts=*/true, "the end of a step");
  }
}

TEST(WatchdogTest, OnlyALackOfProgressCountsAndTheFirstStepGetsLonger) {
  const Stage slow = {0, [](const at::Tensor& x, const StageContext& context) {
                        std::this_thread::sleep_for(milliseconds(
                            context.step == 0 && context.microbatch == 0 ? 1200
                            : context.step == 1                          ? 30
                                                                         : 0));
                        return x;
                      }};
  const auto executor = Must(Executor::Create(
      Must(LoadSchedule("1f1b:p=1,m=40")), {slow},
      {.loss = MeanSquaredError, .timeout = milliseconds(1000)}));
  EXPECT_OK(executor->Step(RandomBatch("batch", {40})));
  EXPECT_OK(executor->Step(RandomBatch("batch", {40})));
  std::this_thread::sleep_for(milliseconds(1200));
  EXPECT_OK(executor->Step(RandomBatch("batch", {40})));
}

// Its abort ends only once the other transport's has begun, as NCCL's does
// behind another communicator's stuck kernel.
class Entangled : public Transport {
 public:
  explicit Entangled(std::latch& aborts) : aborts_(aborts) {}

  std::string name() const override { return "entangled"; }
  int rank() const override { return 0; }
  int size() const override { return 1; }
  c10::Device device() const override { return at::kCPU; }
  absl::StatusOr<std::unique_ptr<Pending>> Post(
      absl::Span<const Transfer>) override {
    return nullptr;
  }
  absl::StatusOr<std::unique_ptr<Pending>> AllReduce(
      const at::Tensor&, absl::Span<const int>) override {
    return nullptr;
  }
  absl::Status Health() override { return absl::OkStatus(); }
  void Abort(const absl::Status&) override { aborts_.arrive_and_wait(); }

 private:
  std::latch& aborts_;
};

TEST(WatchdogTest, NoAbortWaitsForAnother) {
  std::latch aborts(2);
  const auto executor = Must(
      Executor::Create(Must(LoadSchedule("1f1b:p=1,m=2")), {{0, Identity}},
                       {.loss = MeanSquaredError,
                        .transport = std::make_shared<Entangled>(aborts),
                        .data_parallel = std::make_shared<Entangled>(aborts)}));
  EXPECT_THAT(executor->Step(RandomBatch("short", {1})), FailsWith("too few"));
  EXPECT_TRUE(aborts.try_wait());
}

TEST(WatchdogTest, AbortFromAnotherThreadWakesABlockedStep) {
  const Transports ends = MakeLocalTransports(2);
  std::unique_ptr<Executor> executors[2];
  OnThreads(2, [&](int rank) {
    executors[rank] = Must(Arguments(ends[rank]).Create());
  });
  std::latch waiting(1);
  const HookHandle handle =
      executors[1]->hooks().AddPre([&](const HookEvent& event) {
        if (event.kind == HookKind::kStep) waiting.count_down();
        return absl::OkStatus();
      });
  OnThreads(2, [&](int thread) {
    if (thread == 0) {
      EXPECT_THAT(executors[1]->Step({{}, {at::ones({2})}}),
                  FailsWith("rank 1: interrupted"));
      return;
    }
    waiting.wait();
    executors[1]->Abort(absl::CancelledError("interrupted"));
  });
  EXPECT_THAT(executors[0]->Step(RandomBatch("batch", {2})),
              FailsWith("rank 1: interrupted"));
}

}  // namespace
}  // namespace pipeloom::test

// The watchdog, the flight recorder and the other hooks on an accelerator.

#include <chrono>
#include <future>
#include <iostream>
#include <latch>
#include <random>
#include <thread>

#include "flight/diagnose.h"
#include "pipeloom/executor/observers/finite_check.h"
#include "pipeloom/executor/observers/profiler.h"
#include "pipeloom/executor/observers/tracer.h"
#include "pipeloom/sim/machine.h"
#include "tests/support/environment.h"
#include "tests/torch_support/cluster.h"
#include "tests/torch_support/small_job.h"

namespace pipeloom {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;
using test::FailsWith;
using test::Must;
using test::OnThreads;
using test::Scratch;
using test::SmallRank;
using test::Transports;
using testing::ElementsAre;

constexpr milliseconds kTimeout(1500);
// A loaded machine may add this much. The real overrun is printed.
constexpr milliseconds kAllowedOverrun(15'000);

enum class Fault { kEndlessKernel, kFailedCall, kAsyncError, kException };
constexpr const char* kFaultNames[] = {"endless kernel", "failed call",
                                       "asynchronous error", "exception"};

// Returns how long the last rank outlived its timeout.
Clock::duration RunFault(uint64_t seed) {
  std::mt19937 random(seed);
  const auto fault = static_cast<Fault>(seed % 4);
  const int size = 2 + static_cast<int>(random() % 3);
  const int pipelines = size == 2 && random() % 2 == 0 ? 2 : 1;
  const int world = size * pipelines;
  const int victim = static_cast<int>(random() % world);
  const char* names[] = {"1f1b", "zb-h1", "zb-v", "gpipe"};
  const std::string schedule =
      absl::StrFormat("%s:p=%d,m=4", names[random() % 4], size);
  int countdown = static_cast<int>(random() % 16);
  const bool dynamic = random() % 4 == 0;
  const bool share_loss = random() % 2 == 0;
  SCOPED_TRACE(absl::StrFormat("seed %d: %s on rank %d of %d, %s", seed,
                               kFaultNames[seed % 4], victim, world, schedule));

  const Scratch folder;
  sim::Machine machine({.devices = world,
                        .seed = random(),
                        .implicit_launch_order = true,
                        .peers_see_abort = random() % 2 == 0});
  std::vector<ExecutorOptions> options(
      world,
      {.shapes = dynamic ? Shapes::kDynamic : Shapes::kStatic,
       .streams = seed / 4 % 2 == 0 ? StreamMode::kLink : StreamMode::kOne,
       .share_loss = share_loss,
       .flight_recorder = {.folder = folder.path}});
  const auto join = [&](int first, int stride, int count, auto field) {
    std::vector<int> ranks(count);
    for (int i = 0; i < count; ++i) ranks[i] = first + i * stride;
    const Transports ends = Must(machine.NcclTransports(ranks));
    for (int i = 0; i < count; ++i) options[ranks[i]].*field = ends[i];
  };
  for (int i = 0; i < pipelines; ++i) {
    join(i * size, 1, size, &ExecutorOptions::transport);
  }
  for (int i = 0; pipelines > 1 && i < size; ++i) {
    join(i, size, pipelines, &ExecutorOptions::data_parallel);
  }

  Clock::time_point struck;
  Action place;
  std::vector<Executor*> executors(world);
  const auto strike = [&](const HookEvent& event) {
    if (event.kind != HookKind::kCompute || countdown-- != 0) return;
    // Only now, so that a loaded machine causes no timeout of its own.
    for (Executor* executor : executors) executor->SetTimeout(kTimeout);
    struck = Clock::now();
    place = event.action;
    switch (fault) {
      case Fault::kEndlessKernel:
        return sim::LaunchEndlessKernel(machine.device(victim));
      case Fault::kFailedCall:
        return machine.FailCall(victim,
                                seed % 16 < 8 ? "ncclSend" : "ncclRecv");
      case Fault::kAsyncError:
        return machine.InjectAsyncError(victim);
      case Fault::kException:
        throw std::runtime_error("the seeded exception");
    }
  };
  std::vector<Clock::time_point> ends(world);
  std::latch warm(world);
  std::latch survivors(world - 1);
  std::thread operator_of_the_machine([&] {
    survivors.wait();
    // A host that waits for every call cannot get away from its own kernel.
    std::this_thread::sleep_for(milliseconds(300));
    const Diagnosis diagnosis = Diagnose(Must(ReadFlightFolder(folder.path)));
    EXPECT_THAT(diagnosis.culprits(), ElementsAre(victim))
        << DiagnosisToText(diagnosis);
    const Finding& finding = diagnosis.findings.at(0);
    const bool endless = fault == Fault::kEndlessKernel;
    EXPECT_EQ(ToString(finding.kind), endless ? "stuck" : "error");
    if (endless) {
      EXPECT_EQ(finding.action, place) << DiagnosisToText(diagnosis);
    }
    machine.EndEndlessKernels();
  });
  OnThreads(world, [&](int rank) {
    SmallRank job(schedule, std::move(options[rank]));
    // Some faults strike around the switch of Plans, and some after it.
    EXPECT_OK(job.Steps(1 + static_cast<int>(seed % 5)));
    EXPECT_OK(job.executor().Synchronize());
    executors[rank] = &job.executor();
    warm.arrive_and_wait();
    if (rank == victim) {
      job.executor().hooks().AddPre([&](const HookEvent& event) {
        strike(event);
        return absl::OkStatus();
      });
    }
    absl::Status status = job.Steps(5);
    status.Update(job.executor().Synchronize());
    EXPECT_FALSE(status.ok()) << "rank " << rank << ", seed " << seed;
    if (rank == victim) return;
    job.created = status;
    ends[rank] = Clock::now();
    survivors.count_down();
  });
  operator_of_the_machine.join();
  EXPECT_THAT(machine.report().races, testing::IsEmpty());
  EXPECT_EQ(machine.report().open_communicators, 0);
  const Clock::duration overrun = std::ranges::max(ends) - struck - kTimeout;
  EXPECT_LT(overrun, kAllowedOverrun);
  return overrun;
}

TEST(AcceleratorFaultTest, SurvivorsEndAndTheCulpritIsNamed) {
  Clock::duration longest = -kTimeout;
  for (int seed = 0; seed < test::Seeds(8); ++seed) {
    longest = std::max(longest, RunFault(seed));
  }
  std::cout << test::Seeds(8) << " faults; longest overrun "
            << std::chrono::duration<double>(longest).count() << " s\n";
}

TEST(AcceleratorFaultTest, TheTimeoutHoldsWhileQueriesOfEventsBlock) {
  sim::Machine machine({.timing = sim::Timing::kLate});
  std::promise<absl::Status> reason;
  // The recorder queries events too, and its abort hook runs first.
  const Scratch folder;
  SmallRank job("1f1b:p=1,m=2", {.transport = Must(machine.NcclTransports())[0],
                                 .flight_recorder = {.folder = folder.path}});
  job.executor().hooks().AddAbort(
      [&](const absl::Status& status) { reason.set_value(status); });
  ASSERT_OK(job.Steps(1));
  ASSERT_OK(job.executor().Synchronize());
  sim::LaunchEndlessKernel(machine.device(0));
  machine.BlockQueries(0);
  EXPECT_OK(job.Steps(1));
  job.executor().SetTimeout(milliseconds(300));
  std::future<absl::Status> failure = reason.get_future();
  // The bound only keeps a broken watchdog from hanging the test.
  const std::future_status ended = failure.wait_for(std::chrono::minutes(1));
  machine.EndEndlessKernels();
  ASSERT_EQ(ended, std::future_status::ready);
  EXPECT_THAT(failure.get(), FailsWith("its device made no progress"));
}

TEST(AcceleratorHooksTest, ATraceThatIsCollectedADayLaterIsAsSharp) {
  sim::Machine machine({.operator_time = 0});
  SmallRank job("gpipe:p=1,m=2",
                {.transport = Must(machine.NcclTransports())[0]},
                [](at::Tensor y, const StageContext&) {
                  sim::LaunchTimedKernel(y.device(), 0.25);
                  return y;
                });
  Tracer tracer(job.executor());
  ASSERT_OK(job.Steps(1));
  sim::LaunchTimedKernel(machine.device(0), 24 * 3600e3);
  // The host's clock gets there too.
  c10::Stream(c10::Stream::DEFAULT, machine.device(0)).synchronize();
  const Trace trace = Must(tracer.Collect());
  ASSERT_EQ(trace.spans.at(1).action, Action::F(0, 1));
  EXPECT_NEAR(trace.spans[1].start - trace.spans[0].start, 250, 0.01);
}

TEST(AcceleratorHooksTest, TimeWithEventsAndNeverWaitInAStep) {
  const Scratch folder;
  sim::Machine machine({.devices = 2,
                        .timing = sim::Timing::kLate,
                        .buffered_sends = false,
                        .operator_time = 0,
                        .transfer_time = 0.5});
  const Transports ends = Must(machine.NcclTransports());
  std::vector<std::unique_ptr<SmallRank>> jobs(2);
  std::vector<std::unique_ptr<Tracer>> tracers(2);
  std::vector<std::unique_ptr<Profiler>> profilers(2);
  const auto timed = [](at::Tensor y, const StageContext& context) {
    sim::LaunchTimedKernel(y.device(), 1000 * (context.stage + 1));
    return y;
  };
  OnThreads(2, [&](int rank) {
    jobs[rank] = std::make_unique<SmallRank>(
        "1f1b:p=2,m=3",
        ExecutorOptions{.transport = ends[rank],
                        .flight_recorder = {.folder = folder.path}},
        timed);
    tracers[rank] = std::make_unique<Tracer>(jobs[rank]->executor());
    profilers[rank] = std::make_unique<Profiler>(jobs[rank]->executor());
    EXPECT_OK(jobs[rank]->Steps(1));
  });
  const int64_t waits = machine.report().host_waits;
  OnThreads(2, [&](int rank) { EXPECT_OK(jobs[rank]->Steps(2)); });
  EXPECT_EQ(machine.report().host_waits, waits);
  OnThreads(2, [&](int rank) {
    const Costs costs = Must(profilers[rank]->Gather());
    EXPECT_NEAR(costs.forward[0], 1000, 0.01);
    EXPECT_NEAR(costs.forward[1], 2000, 0.01);
    EXPECT_NEAR(costs.comm, 0.5, 0.01);
    // Three steps of three microbatches, with F, B and two message ends a rank.
    EXPECT_EQ(Must(tracers[rank]->Gather()).spans.size(), 3 * 3 * 4 * 2);
    tracers[rank] = nullptr;
    profilers[rank] = nullptr;
    jobs[rank] = nullptr;
  });
  EXPECT_OK(machine.Check());
}

TEST(AcceleratorHooksTest, TheNanCheckTellsTheMakerFromTheReceiver) {
  const Scratch folder;
  sim::Machine machine({.devices = 2, .peers_see_abort = false});
  const Transports ends = Must(machine.NcclTransports());
  const auto spoil = [](const at::Tensor& y, const StageContext& context) {
    return context.stage == 0 && context.microbatch == 2 ? y / 0 : y;
  };
  OnThreads(2, [&](int rank) {
    SmallRank job(
        "1f1b:p=2,m=3",
        {.transport = ends[rank], .flight_recorder = {.folder = folder.path}},
        spoil);
    AddFiniteCheck(job.executor());
    EXPECT_THAT(job.Steps(1), FailsWith(rank == 0 ? "(0F2, step 0) made"
                                                  : "(1F2, step 0) was given"));
  });
  EXPECT_THAT(Diagnose(Must(ReadFlightFolder(folder.path))).culprits(),
              ElementsAre(0));
}

}  // namespace
}  // namespace pipeloom

// The hooks that ship, on the CPU, and a long run with all of them.

#include <malloc.h>

#include <barrier>
#include <chrono>
#include <cmath>
#include <sstream>
#include <thread>

#include "flight/diagnose.h"
#include "pipeloom/ir/costs_io.h"
#include "pipeloom/ir/files.h"
#include "tests/executor/hook_examples.h"
#include "tests/support/environment.h"
#include "tests/torch_support/cluster.h"
#include "tests/torch_support/small_job.h"

namespace pipeloom {
namespace {

using std::chrono::milliseconds;
using test::FailsWith;
using test::Must;
using test::OnThreads;
using test::Scratch;
using test::SmallRank;
using test::Transports;
using testing::ElementsAre;
using testing::HasSubstr;

// Runs `body` on each rank of a pipeline of two.
void OnTwoRanks(const std::string& schedule, const ExecutorOptions& shared,
                const SmallRank::Edit& edit,
                const std::function<void(int, SmallRank&)>& body) {
  const Transports ends = test::LocalCluster().make_group({0, 1});
  OnThreads(2, [&](int rank) {
    ExecutorOptions options = shared;
    options.transport = ends[rank];
    SmallRank job(schedule, options, edit);
    body(rank, job);
  });
}

ExecutorOptions RecordingTo(const Scratch& folder) {
  return {.flight_recorder = {.folder = folder.path}};
}

Diagnosis DiagnosisOf(const Scratch& folder) {
  return Diagnose(Must(ReadFlightFolder(folder.path)));
}

TEST(DocsTest, ExamplesDoWhatTheySay) {
  OnTwoRanks("1f1b:p=2,m=3", {}, nullptr, [](int rank, SmallRank& job) {
    int64_t bytes = 0;
    std::ostringstream log;
    examples::CountBytesSent(job.executor(), bytes);
    examples::LogFailure(job.executor(), log);
    EXPECT_OK(examples::CheckedStep(job.executor(), job.batch));
    EXPECT_EQ(bytes, 3 * 4 * sizeof(float));
    EXPECT_THAT(Must(job.executor().Gather(std::string(rank, '\0'))),
                ElementsAre("", std::string(1, '\0')));
    job.batch.inputs[0] = job.batch.inputs[0] * NAN;
    EXPECT_FALSE(examples::CheckedStep(job.executor(), job.batch).ok());
    EXPECT_THAT(log.str(), HasSubstr("a NaN or Inf in input 0 of the batch"));
  });
}

TEST(TracerTest, MergesRanksAndFeedsTheSimulator) {
  const Scratch folder;
  std::filesystem::create_directory(folder.path);
  const auto delay = [](at::Tensor y, const StageContext& context) {
    if (context.stage == 2) std::this_thread::sleep_for(milliseconds(20));
    return y;
  };
  OnTwoRanks("zb-v:p=2,m=2", {}, delay, [&](int, SmallRank& job) {
    EXPECT_OK(examples::Measure(job.executor(), job.batch, folder.path));
  });

  const std::string json = Must(ReadFile(folder.path + "/trace.json"));
  std::map<std::string, std::vector<TraceSpan>> spans;
  for (const TraceSpan& span : Must(ParseTrace(json)).spans) {
    if (span.action) spans[ToString(*span.action)].push_back(span);
  }
  // Three actions on each of four stages, and both ends of four messages.
  EXPECT_EQ(spans.size(), 2 * (12 + 8));
  for (const auto& [name, list] : spans) {
    ASSERT_EQ(list.size(), 2) << name;
    EXPECT_EQ(list[0].step, 1) << name;
  }
  EXPECT_EQ(spans["2F1"][0].rank, 1);
  EXPECT_EQ(spans["2SEND_F1"][0].detail, "Float[1, 4]");
  EXPECT_GE(spans["2F1"][0].end - spans["2F1"][0].start, 20e3);
  EXPECT_GT(spans["3F1"][0].start, spans["2F1"][0].start);

  const Costs costs = Must(ReadCosts(folder.path + "/costs.json"));
  EXPECT_OK(CheckCosts(costs, 4));
  EXPECT_GE(costs.forward[2], 20);

  EXPECT_GT(costs.backward_weight[3], 0);
  EXPECT_GT(costs.comm, 0);
}

TEST(ProfilerTest, NeedsAStepAndSharesOutAWholeBackward) {
  OnTwoRanks("1f1b:p=2,m=2", {}, nullptr, [](int, SmallRank& job) {
    Profiler profiler(job.executor());
    EXPECT_OK(job.Steps(1));
    EXPECT_THAT(profiler.Gather(), FailsWith("measured no training step"));
    EXPECT_OK(job.Steps(1));
    const Costs costs = Must(profiler.Gather());
    EXPECT_EQ(costs.backward_input[0], 0);
    EXPECT_GT(costs.backward_input[1], 0);
    EXPECT_EQ(costs.backward_input[1], costs.backward_weight[1]);
  });
}

TEST(FiniteCheckTest, NamesTheFirstStageAndMicrobatch) {
  struct Case {
    int stage;
    // Applied to that stage's output for microbatch 1.
    std::function<at::Tensor(const at::Tensor&)> spoil;
    std::string error;
  };
  // Its value is finite, and its gradient is not.
  const auto kink = [](const at::Tensor& y) {
    return y + (y - y.detach()).sqrt();
  };
  const Case cases[] = {
      {2, [](const at::Tensor& y) { return y / 0; },
       "stage 2, microbatch 1 (2F1, step 0) made a NaN or Inf in output 0"},
      {1, kink, "(1I1, step 0) made a NaN or Inf in the gradient of input 0"},
      {0, kink, "(0W1, step 0) made a NaN or Inf in the gradient of weight 0"},
  };
  for (const Case& c : cases) {
    const Scratch folder;
    const auto edit = [&](const at::Tensor& y, const StageContext& context) {
      return context.stage == c.stage && context.microbatch == 1 ? c.spoil(y)
                                                                 : y;
    };
    OnTwoRanks("zb-v:p=2,m=3", RecordingTo(folder), edit,
               [&](int, SmallRank& job) {
                 AddFiniteCheck(job.executor(), {.parameters = job.weights});
                 EXPECT_THAT(job.Steps(2), FailsWith(c.error));
               });
    EXPECT_THAT(DiagnosisOf(folder).culprits(), ElementsAre(c.stage > 0));
  }
}

TEST(FiniteCheckTest, MayAllowInfinity) {
  const auto infinite = [](const at::Tensor& y, const StageContext&) {
    return y - INFINITY;
  };
  OnTwoRanks("1f1b:p=2,m=2", {}, infinite, [](int, SmallRank& job) {
    AddFiniteCheck(job.executor(), {.allow_infinity = true});
    EXPECT_OK(job.Steps(1));
  });
}

TEST(FlightRecorderTest, OneVariableTurnsItOnAndAttemptsAddUp) {
  const Scratch folder;
  setenv("PIPELOOM_FLIGHT_RECORD", folder.path.c_str(), 1);
  for (int steps : {1, 200}) {
    OnTwoRanks("1f1b:p=2,m=2", {}, nullptr,
               [&](int, SmallRank& job) { EXPECT_OK(job.Steps(steps)); });
  }
  unsetenv("PIPELOOM_FLIGHT_RECORD");
  EXPECT_EQ(Must(ReadFlightFolder(folder.path, 0)).records[1].dropped, 0);
  const FlightFolder latest = Must(ReadFlightFolder(folder.path));
  EXPECT_TRUE(Diagnose(latest).healthy());
  const FlightRecord& record = latest.records.at(1);
  EXPECT_EQ(record.identity.attempt, 1);
  EXPECT_EQ(record.identity.plan_name, "1f1b:p=2,m=2");
  EXPECT_EQ(record.run_id, latest.records[0].run_id);
  EXPECT_GT(record.dropped, 0);
  EXPECT_EQ(record.entries.back().step, 199);
  EXPECT_THAT(FlightRecordsToJson({record}), HasSubstr("Float[1, 4]"));
}

TEST(FlightRecorderTest, NumbersReplicasOnTransportsThatKnowNoJob) {
  const Scratch folder;
  std::vector<Transports> groups(4);
  for (Transports& ends : groups)
    ends = test::LocalCluster().make_group({0, 1});
  OnThreads(4, [&](int rank) {
    ExecutorOptions options = RecordingTo(folder);
    options.transport = groups[rank / 2][rank % 2];
    options.data_parallel = groups[2 + rank % 2][rank / 2];
    EXPECT_OK(SmallRank("1f1b:p=2,m=2", options).Steps(1));
  });
  const FlightIdentity identity =
      Must(ReadFlightFolder(folder.path)).records.at(2).identity;
  EXPECT_EQ(identity.pipeline, 1);
  EXPECT_THAT(identity.members, ElementsAre(2, 3));
  EXPECT_THAT(identity.replicas, ElementsAre(0, 2));
}

TEST(FlightRecorderTest, SeesARefusedHandshake) {
  const Scratch folder;
  const Transports ends = test::LocalCluster().make_group({0, 1, 2});
  OnThreads(3, [&](int rank) {
    ExecutorOptions options = RecordingTo(folder);
    options.transport = ends[rank];
    const SmallRank job(rank == 1 ? "gpipe:p=3,m=4" : "1f1b:p=3,m=4", options);
    EXPECT_FALSE(job.created.ok());
  });
  const Diagnosis diagnosis = DiagnosisOf(folder);
  EXPECT_THAT(diagnosis.culprits(), ElementsAre(1));
  EXPECT_THAT(diagnosis.explanation(), HasSubstr("rank 1: gpipe:p=3,m=4"));
}

TEST(FlightRecorderTest, SeesAChangeOfType) {
  const Scratch folder;
  const auto edit = [](const at::Tensor& y, const StageContext& context) {
    return context.step == 1 ? y.to(at::kDouble) : y;
  };
  OnTwoRanks("1f1b:p=2,m=2", RecordingTo(folder), edit,
             [](int, SmallRank& job) { EXPECT_FALSE(job.Steps(2).ok()); });
  const Finding finding = DiagnosisOf(folder).findings.at(0);
  EXPECT_EQ(finding.kind, FindingKind::kMismatch);
  EXPECT_THAT(finding.culprits, ElementsAre(0));
  EXPECT_THAT(finding.explanation, HasSubstr("Double[1, 4]"));
}

struct Usage {
  int64_t heap = 0;
  int64_t threads = 0;
  int64_t files = 0;
};

Usage MeasureUsage() {
  const auto count = [](const char* folder) {
    const std::filesystem::directory_iterator entries(folder);
    return std::distance(begin(entries), end(entries));
  };
  const struct mallinfo2 heap = mallinfo2();
  return {static_cast<int64_t>(heap.uordblks + heap.hblkhd),
          count("/proc/self/task"), count("/proc/self/fd")};
}

TEST(LongRunTest, TenThousandStepsLeaveMemoryThreadsAndFilesFlat) {
  for (const bool gloo : {false, true}) {
    const Scratch folder;
    const Transports ends =
        (gloo ? test::GlooCluster() : test::LocalCluster()).make_group({0, 1});
    std::vector<Usage> usage;
    usage.reserve(2);
    std::barrier both(2, [&]() noexcept { usage.push_back(MeasureUsage()); });
    OnThreads(2, [&](int rank) {
      ExecutorOptions options = RecordingTo(folder);
      options.transport = ends[rank];
      options.share_loss = true;
      SmallRank job(gloo ? "1f1b:p=2,m=1" : "zb-h1:p=2,m=2", options);
      const Tracer tracer(job.executor());
      const Profiler profiler(job.executor());
      for (int steps : {200, 10'000}) {
        EXPECT_OK(job.Steps(steps));
        both.arrive_and_wait();
      }
    });
    std::cout << (gloo ? "gloo" : "local") << ": heap " << usage[0].heap
              << " -> " << usage[1].heap << ", threads " << usage[1].threads
              << ", files " << usage[1].files << "\n";
    // The smallest allocation in each step would come to five times this.
    EXPECT_LT(usage[1].heap - usage[0].heap, 64 << 10);
    EXPECT_LE(usage[1].threads, usage[0].threads);
    EXPECT_EQ(usage[1].files, usage[0].files);
  }
}

}  // namespace
}  // namespace pipeloom

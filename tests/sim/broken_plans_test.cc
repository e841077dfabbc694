// The checks can fail: each way of breaking a Plan is refused by its checker,
// and, with that off, shows on the simulated accelerator.

#include <gtest/gtest-spi.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "pipeloom/lowering/plan_checker.h"
#include "tests/support/environment.h"
#include "tests/support/offloads.h"
#include "tests/support/status.h"
#include "tests/torch_support/scenario.h"
#include "tests/torch_support/sim_cluster.h"

namespace pipeloom::test {
namespace {

using Steps = std::vector<PlanStep>;
// Breaks `steps` at one position, or returns false if it does not apply there.
using Mutation = std::function<bool(Steps& steps, int position)>;

bool DeleteWait(Steps& steps, int position) {
  if (steps[position].kind != StepKind::kWait) return false;
  steps.erase(steps.begin() + position);
  return true;
}

// One of the copy stream, or for it.
bool DeleteWaitOfCopy(Steps& steps, int position) {
  const PlanStep& wait = steps[position];
  const auto record = std::find_if(
      steps.rend() - position, steps.rend(), [&](const PlanStep& step) {
        return step.kind == StepKind::kRecord && step.index == wait.index;
      });
  return wait.kind == StepKind::kWait &&
         (wait.stream == StreamId::kCopy ||
          record->stream == StreamId::kCopy) &&
         DeleteWait(steps, position);
}

// Moves a release up to the end of its transfer's group.
bool ReleaseEarly(Steps& steps, int position) {
  const auto release = steps.begin() + position;
  if (release->kind != StepKind::kRelease) return false;
  auto last = std::find_if(steps.begin(), release, [&](const PlanStep& step) {
    return step.kind == StepKind::kTransfer && step.action == release->action;
  });
  while (last->group_continues) ++last;
  std::rotate(last + 1, release, release + 1);
  return true;
}

// Swaps a receive with its queue's next one into another slot. Two into one
// slot differ only in name.
bool SwapReceives(Steps& steps, int position) {
  const auto is_receive = [](const PlanStep& step) {
    return step.kind == StepKind::kTransfer && IsRecv(step.action.kind);
  };
  const auto first = steps.begin() + position;
  const auto second = std::find_if(first + 1, steps.end(), [&](auto& step) {
    return is_receive(step) && step.index != first->index &&
           step.queue == first->queue;
  });
  if (!is_receive(*first) || second == steps.end()) return false;
  std::swap(first->action, second->action);
  std::swap(first->index, second->index);
  return true;
}

// What shows that `plan` is wrong when it is run unchecked, or "nothing".
std::string Symptom(Scenario scenario, const Plan& plan,
                    const Outcome& expected, uint64_t seed) {
  scenario.options.check_plan = false;
  scenario.options.edit_plan = [&](Plan& lowered) {
    if (lowered.sends_shapes == plan.sends_shapes) lowered = plan;
  };
  sim::Machine machine(
      {.devices = plan.num_ranks(),
       .seed = seed,
       .implicit_launch_order = scenario.options.streams == StreamMode::kLink});
  // A step finds its stream busy, as it does behind an optimiser.
  scenario.on_start = [](Executor& executor) {
    executor.hooks().AddPre([](const HookEvent& event) {
      if (event.kind == HookKind::kStep)
        sim::LaunchTimedKernel(event.stream->device(), 1);
      // The first stage's I has nothing to compute, so by itself it would never
      // read the gradient that the Plan makes it wait for.
      if (event.kind == HookKind::kCompute && event.action.stage == 0 &&
          event.action.kind == ActionKind::kBackwardInput) {
        event.tensors[0].neg();
      }
      return absl::OkStatus();
    });
  };
  // The harness itself objects to NaNs, which are expected here.
  testing::TestPartResultArray ignored;
  const testing::ScopedFakeTestPartResultReporter quiet(
      testing::ScopedFakeTestPartResultReporter::INTERCEPT_ALL_THREADS,
      &ignored);
  const Outcome outcome = RunPipelined(scenario, ClusterOn(machine));
  const sim::Report report = machine.report();
  if (!report.races.empty()) return "a race";
  if (!report.violations.empty()) return "a misuse of NCCL";
  if (!report.deadlocks.empty()) return "a deadlock";
  if (!std::ranges::all_of(outcome.statuses, &absl::Status::ok)) {
    return "an error of the executor";
  }
  return Agree(outcome, expected) ? "nothing" : "wrong gradients";
}

void TryEverywhere(const Mutation& mutate, StreamMode streams,
                   bool offloads = false) {
  std::vector<std::string> schedules = {"1f1b:p=2,m=3", "zb-v:p=2,m=2"};
  if (Seeds(1) > 1) {
    schedules.insert(schedules.end(),
                     {"gpipe:p=3,m=4", "1f1b:p=4,m=6", "interleaved:p=3,m=3",
                      "zb-h1:p=3,m=5", "dualpipe-v:p=2,m=4"});
  }
  std::map<std::string, int> counts;
  uint64_t seed = 0;
  for (const std::string& name : schedules) {
    Scenario scenario = DefaultScenario(name);
    scenario.ops.resize(2);
    std::mt19937 random(seed);
    if (offloads) scenario.schedule = WithOffloads(scenario.schedule, random);
    // A transposed output is sent as a copy, which only its slot keeps alive.
    scenario.build = [](StageBuilder& builder) {
      builder.stage.forward = [w = builder.Weight()](const at::Tensor& x) {
        return w.mm(x.tanh().t()).t();
      };
    };
    scenario.options.streams = streams;
    scenario.options.timeout = std::chrono::seconds(20);
    for (Op& op : scenario.ops) op.options.max_grad_norm = 0.1;
    const Outcome expected = RunUnpipelined(scenario);

    Plan sound;
    Scenario spy = scenario;
    spy.on_start = [&](Executor& executor) {
      if (executor.transport().rank() == 0) sound = executor.plan();
    };
    sim::Machine machine({.devices = scenario.schedule.num_ranks(),
                          .implicit_launch_order = true});
    ASSERT_TRUE(MatchesUnpipelined(spy, ClusterOn(machine)));
    ASSERT_EQ(Symptom(scenario, sound, expected, seed), "nothing");

    for (int rank = 0; rank < sound.num_ranks(); ++rank) {
      const Steps& steps = sound.ranks[rank].steps;
      for (int position = 0; position < steps.size(); ++position) {
        Plan plan = sound;
        if (!mutate(plan.ranks[rank].steps, position)) continue;
        const absl::Status verdict = CheckPlan(plan);
        const std::string symptom = Symptom(scenario, plan, expected, ++seed);
        ++counts[absl::StrCat(verdict.ok() ? "accepted" : "refused", ", and ",
                              symptom)];
        EXPECT_EQ(verdict.ok(), symptom == "nothing")
            << name << ", rank " << rank << ", step " << position << ", "
            << ToString(steps[position]) << ": " << verdict << "; " << symptom;
      }
    }
  }
  EXPECT_GT(seed, 5);
  std::puts(absl::StrJoin(counts, "\n", absl::PairFormatter(": ")).c_str());
}

class BrokenPlansTest : public testing::TestWithParam<StreamMode> {};

TEST_P(BrokenPlansTest, ADeletedWait) { TryEverywhere(DeleteWait, GetParam()); }
TEST_P(BrokenPlansTest, ADeletedWaitOfACopy) {
  TryEverywhere(DeleteWaitOfCopy, GetParam(), /*offloads=*/true);
}
TEST_P(BrokenPlansTest, AnEarlyRelease) {
  TryEverywhere(ReleaseEarly, GetParam());
}
TEST_P(BrokenPlansTest, SwappedReceives) {
  TryEverywhere(SwapReceives, GetParam());
}

INSTANTIATE_TEST_SUITE_P(, BrokenPlansTest,
                         testing::Values(StreamMode::kOne, StreamMode::kLink),
                         [](const auto& info) { return ToString(info.param); });

}  // namespace
}  // namespace pipeloom::test

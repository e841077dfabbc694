// Times a scenario on the simulated accelerator.

#ifndef PIPELOOM_TESTS_TORCH_SUPPORT_STREAMS_CLOCK_H_
#define PIPELOOM_TESTS_TORCH_SUPPORT_STREAMS_CLOCK_H_

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <deque>

#include "tests/torch_support/scenario.h"
#include "tests/torch_support/sim_cluster.h"

namespace pipeloom::test {

// The second step's length on the streams' own clock, if actions take as long
// as `scenario.options.costs` say.
inline double StepOnTheStreamsClock(Scenario scenario) {
  const Costs& costs = scenario.options.costs;
  const int ranks = scenario.schedule.num_ranks();
  sim::Machine machine({.devices = ranks,
                        .buffered_sends = false,
                        .operator_time = 0,
                        .transfer_time = costs.comm});
  // Its all-reduce ends the first step at one instant on all ranks.
  scenario.options.share_loss = true;
  std::deque<c10::Event> starts;
  std::deque<c10::Event> ends;
  for (int rank = 0; rank < ranks; ++rank) {
    starts.emplace_back(c10::kPrivateUse1, c10::EventFlag::BACKEND_DEFAULT);
    ends.emplace_back(c10::kPrivateUse1, c10::EventFlag::BACKEND_DEFAULT);
  }
  scenario.on_start = [&](Executor& executor) {
    const int rank = executor.transport().rank();
    executor.hooks().AddPre([&, rank](const HookEvent& event) {
      if (event.kind == HookKind::kStep) starts[rank].record(*event.stream);
      if (event.kind == HookKind::kCopy) {
        const c10::StreamGuard on_copy_stream(*event.stream);
        sim::LaunchTimedKernel(machine.device(rank),
                               costs.offload[event.action.stage]);
      }
      if (event.kind == HookKind::kCompute) {
        sim::LaunchTimedKernel(machine.device(rank),
                               costs.Duration(event.action));
        ends[rank].record(*event.stream);
      }
      return absl::OkStatus();
    });
  };
  EXPECT_TRUE(MatchesUnpipelined(scenario, ClusterOn(machine)));
  machine.Settle();
  double step = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    EXPECT_EQ(starts[0].elapsedTime(starts[rank]), 0);
    step = std::max(step, starts[0].elapsedTime(ends[rank]));
  }
  return step;
}

}  // namespace pipeloom::test

#endif  // PIPELOOM_TESTS_TORCH_SUPPORT_STREAMS_CLOCK_H_

// Runs the executor on the simulated accelerator's clock, for bench_streams.py.
//
// Reads one case a line, as JSON, and answers each with a line.

#include <ATen/ATen.h>
#include <c10/core/Event.h>

#include <algorithm>
#include <deque>
#include <future>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "pipeloom/executor/executor.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/generate.h"
#include "pipeloom/sim/machine.h"

namespace pipeloom {
namespace {

using Json = nlohmann::json;

// One rank's timed events: for each step, its start and its last action's end.
struct RankResult {
  std::deque<c10::Event> events;
  int buffers = 0;
};

// `times` has, for each step, the length of each of the rank's actions.
absl::Status RunRank(const Schedule& schedule, ExecutorOptions options,
                     const std::vector<std::vector<double>>& times,
                     RankResult& result) {
  const c10::Device device = options.transport->device();
  const at::Tensor weight = at::ones({1}, device).requires_grad_();
  std::vector<Stage> stages;
  for (int index :
       StagesOfRank(schedule.placement, options.transport->rank())) {
    stages.push_back({.index = index, .forward = [=](const at::Tensor& x) {
                        return index == 0 ? x * weight : x;
                      }});
  }
  options.loss = [](const at::Tensor& y, const at::Tensor&) { return y; };
  options.reduction = Reduction::kMean;
  // Its all-reduce makes every rank start the next step at one instant.
  options.share_loss = true;
  PIPELOOM_ASSIGN_OR_RETURN(const auto executor,
                            Executor::Create(schedule, stages, options));
  size_t next = 0;
  executor->hooks().AddPre([&](const HookEvent& event) {
    if (event.kind == HookKind::kStep) next = 0;
    if (event.kind == HookKind::kCompute)
      sim::LaunchTimedKernel(device, times[event.step].at(next++));
    if (event.kind == HookKind::kStep ||
        (event.kind == HookKind::kCompute && next == times[0].size())) {
      result.events.emplace_back(device.type(), c10::EventFlag::BACKEND_DEFAULT)
          .record(*event.stream);
    }
    return absl::OkStatus();
  });
  const at::Tensor data = at::ones({schedule.num_microbatches}, device);
  for (size_t step = 0; step < times.size(); ++step)
    PIPELOOM_RETURN_IF_ERROR(executor->Step({{data}, {data}}).status());
  result.buffers = MostBuffers(executor->plan());
  return executor->Synchronize();
}

absl::StatusOr<Json> RunCase(const Json& spec) {
  PIPELOOM_ASSIGN_OR_RETURN(
      const Schedule schedule,
      LoadSchedule(spec.at("schedule").get<std::string>()));
  const int ranks = schedule.num_ranks();
  sim::Machine machine({.devices = ranks,
                        .buffered_sends = false,
                        .implicit_launch_order = spec.at("implicit_order"),
                        .operator_time = 0,
                        .transfer_time = spec.at("comm")});
  PIPELOOM_ASSIGN_OR_RETURN(const auto transports, machine.NcclTransports());
  std::vector<RankResult> results(ranks);
  std::vector<std::future<absl::Status>> running;
  running.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    running.push_back(std::async(std::launch::async, [&, rank] {
      return RunRank(
          schedule,
          {.transport = transports[rank],
           .shapes = spec.at("dynamic") ? Shapes::kDynamic : Shapes::kStatic},
          spec.at("times").at(rank), results[rank]);
    }));
  }
  absl::Status status;
  for (auto& each : running) status.Update(each.get());
  status.Update(machine.Check());
  PIPELOOM_RETURN_IF_ERROR(status);
  machine.Settle();
  std::vector<double> steps(results[0].events.size() / 2);
  for (size_t step = 0; step < steps.size(); ++step) {
    for (const RankResult& rank : results) {
      steps[step] = std::max(steps[step], rank.events[2 * step].elapsedTime(
                                              rank.events[2 * step + 1]));
    }
  }
  return Json{{"steps", steps}, {"buffers", results[0].buffers}};
}

}  // namespace
}  // namespace pipeloom

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    const auto result = pipeloom::RunCase(nlohmann::json::parse(line));
    if (!result.ok()) {
      std::cerr << result.status() << "\n";
      return 1;
    }
    std::cout << *result << "\n" << std::flush;
  }
}

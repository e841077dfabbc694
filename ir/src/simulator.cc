#include "pipeloom/ir/simulator.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "ir/src/analysis/simulation.h"
#include "ir/src/verify/dependency_graph.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/verifier.h"

namespace pipeloom {
namespace {

// The queues in which a schedule's own messages run, if they can.
std::optional<Queues> SafeQueues(const Schedule& schedule, Queues queues) {
  if (!HasMessages(schedule)) return std::nullopt;
  const Faults faults = FindFaults(schedule, {queues, 1, /*advise=*/false});
  return faults.errors.empty() ? queues : faults.safe_under;
}

// Times the nodes, each after all that it waits for.
class Clockwork {
 public:
  // Without a `graph` the schedule's own messages play no part.
  Clockwork(const ActionIndex& index, const Costs& costs,
            const DependencyGraph* graph)
      : index_(index),
        costs_(costs),
        graph_(graph),
        times_(index.size()),
        clocks_(index.schedule().num_ranks()) {}

  void Run(const std::vector<int>& order) {
    ActionRef at{0, 0};
    for (int node : order) {
      if (!index_.OnRank(node, at.rank)) at = index_.ref(node);
      at.index = node - index_.node({at.rank, 0});
      const Action& action = index_.schedule().at(at);
      if (IsCompute(action.kind)) {
        RunCompute(action, at.rank, node);
      } else if (graph_ != nullptr) {
        Issue(action, node);
      }
    }
  }

  const Interval& time(int node) const { return times_[node]; }

  // After Run(order), with a graph. See Simulation::departures.
  std::vector<Moment> TraceDepartures(const std::vector<int>& order) const {
    // Where each node's two times come from.
    std::vector<Moment> starts(index_.size()), ends(index_.size());
    for (const int node : order) {
      const ActionKind kind = index_.action(node).kind;
      if (IsCompute(kind)) {
        starts[node] = {node, true};
        ends[node] = {node, false};
        continue;
      }
      const Interval& time = times_[node];
      for (const int earlier : graph_->waits_for(node)) {
        if (times_[earlier].start == time.start) starts[node] = starts[earlier];
        if (times_[earlier].end == time.end) ends[node] = ends[earlier];
      }
      if (IsSend(kind)) starts[node] = ends[node];
      if (IsRecv(kind)) ends[node] = starts[node];
    }
    index_.ForEachAction([&](const Action& action, ActionRef, int node) {
      if (!IsSend(action.kind)) return;
      const int recv = index_.OtherEnd(action);
      if (times_[recv].end > times_[node].end) ends[node] = ends[recv];
    });
    return ends;
  }

  std::optional<double> Departure(const Message& message) const {
    if (graph_ != nullptr) {
      return std::max(times_[index_.Send(message)].end,
                      times_[index_.Recv(message)].end);
    }
    const int producer = index_.Producer(message);
    return producer == kNone ? std::nullopt
                             : std::optional(times_[producer].end);
  }

 private:
  void RunCompute(const Action& action, int rank, int node) {
    double start = clocks_[rank];
    index_.stages().ForEachInput(action, [&](const Message& input) {
      if (index_.schedule().placement[input.source] != rank)
        start = std::max(start, Departure(input).value_or(0) + costs_.comm);
    });
    clocks_[rank] = start + costs_.Duration(action);
    times_[node] = {start, clocks_[rank]};
  }

  // A sharding action takes on the times of the compute before it. One end of a
  // message gets the moment at which it is ready.
  void Issue(const Action& action, int node) {
    Interval& time = times_[node];
    for (int earlier : graph_->waits_for(node)) {
      time.start = std::max(time.start, times_[earlier].start);
      time.end = std::max(time.end, times_[earlier].end);
    }
    if (IsSend(action.kind)) time.start = time.end;
    if (IsRecv(action.kind)) time.end = time.start;
  }

  const ActionIndex& index_;
  const Costs& costs_;
  const DependencyGraph* graph_;
  std::vector<Interval> times_;
  std::vector<double> clocks_;
};

}  // namespace

double ApplyMemory(const Action& action, const Costs& costs, double& level) {
  double peak = level;
  ForEachPart(action, [&](const Action& part) {
    const auto change = [&](const PerStage& amount) {
      level += amount[part.stage];
      peak = std::max(peak, level);
    };
    const bool both = part.kind == ActionKind::kBackward;
    if (part.kind == ActionKind::kForward) change(costs.memory_forward);
    if (both || part.kind == ActionKind::kBackwardInput)
      change(costs.memory_input);
    if (both || part.kind == ActionKind::kBackwardWeight)
      change(costs.memory_weight);
  });
  return peak;
}

absl::StatusOr<Timeline> Simulate(const Schedule& schedule, const Costs& costs,
                                  Queues queues) {
  PIPELOOM_ASSIGN_OR_RETURN(Simulation simulation,
                            RunSimulation(schedule, costs, queues));
  return std::move(simulation.timeline);
}

absl::StatusOr<Simulation> RunSimulation(const Schedule& schedule,
                                         const Costs& costs, Queues queues,
                                         bool trace) {
  PIPELOOM_ASSIGN_OR_RETURN(OrderedCompute compute, OrderCompute(schedule));
  PIPELOOM_RETURN_IF_ERROR(CheckCosts(costs, schedule.num_stages()));
  Timeline timeline;
  for (const std::vector<Action>& row : schedule.rows)
    timeline.rows.emplace_back(row.size());
  std::optional<DependencyGraph> graph;
  if (const std::optional<Queues> safe = SafeQueues(schedule, queues))
    graph.emplace(compute.index, DependencyOptions{.queues = safe});
  Clockwork clockwork(compute.index, costs, graph ? &*graph : nullptr);
  if (graph) compute.order = graph->Sort().order;
  clockwork.Run(compute.order);
  std::vector<Moment> departures;
  if (graph && trace) departures = clockwork.TraceDepartures(compute.order);

  double busiest = 0;
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    double first = -1, last = 0, busy = 0, level = 0, peak = 0;
    for (int i = 0; i < schedule.rows[rank].size(); ++i) {
      const Action& action = schedule.rows[rank][i];
      Interval& interval = timeline.rows[rank][i];
      if (IsMessage(action.kind)) {
        const double ready =
            clockwork.Departure(action.message()).value_or(last);
        interval = {ready, ready + costs.comm};
      } else if (!IsCompute(action.kind)) {
        interval = {last, last};
      } else {
        interval = clockwork.time(compute.index.node({rank, i}));
        if (first < 0) first = interval.start;
        last = interval.end;
        busy += costs.Duration(action);
        peak = std::max(peak, ApplyMemory(action, costs, level));
      }
    }
    timeline.step = std::max(timeline.step, last);
    timeline.span = std::max(timeline.span, last - first);
    timeline.peak_memory.push_back(peak);
    busiest = std::max(busiest, busy);
  }
  if (timeline.step > 0)
    timeline.bubble = std::max(0.0, 1 - busiest / timeline.step);
  return Simulation{std::move(compute.index), std::move(timeline),
                    graph.has_value(), std::move(departures)};
}

}  // namespace pipeloom

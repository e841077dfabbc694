#include "pipeloom/ir/simulator.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "ir/src/analysis/simulation.h"
#include "ir/src/verify/dependency_graph.h"
#include "pipeloom/ir/copies.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/verifier.h"
#include "support/strings.h"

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
        copies_(index.has_copies() ? index.size() : 0),
        clocks_(index.schedule().num_ranks()),
        copy_clocks_(clocks_) {}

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
      if (IsCopy(action.kind)) RunCopy(action, at.rank, node);
    }
  }

  const Interval& time(int node) const { return times_[node]; }
  const Interval& copy_time(int node) const { return copies_[node]; }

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
        start = std::max(start,
                         Departure(input).value_or(0) +
                             costs_.Delay(input, index_.schedule().placement));
    });
    if (const int reload = ReloadFor(index_, action); reload != kNone)
      start = std::max(start, copies_[reload].end);
    clocks_[rank] = start + costs_.Duration(action);
    times_[node] = {start, clocks_[rank]};
  }

  void RunCopy(const Action& action, int rank, int node) {
    const double start = std::max(clocks_[rank], copy_clocks_[rank]);
    copy_clocks_[rank] = start + costs_.offload[action.stage];
    copies_[node] = {start, copy_clocks_[rank]};
  }

  // A sharding action, or a copy's issue, takes on the times of the compute
  // before it. One end of a message gets the moment at which it is ready.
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
  std::vector<Interval> copies_;
  std::vector<double> clocks_;
  std::vector<double> copy_clocks_;
};

// What a row holds at its peak. `rest` is what MemoryAtRest() gives.
std::pair<double, MemoryParts> PeakOfRow(const std::vector<Action>& row,
                                         const std::vector<Interval>& times,
                                         const Costs& costs,
                                         const MemoryParts& rest) {
  const double resident = rest.resident();
  MemoryWalk walk(row, times, costs, resident);
  double& level = walk.level;
  double for_weight = 0, peak = resident;
  MemoryParts parts = rest;
  parts.transient = 0;
  const auto reach = [&](double top, double held, double waiting) {
    if (top <= peak) return;
    peak = top;
    parts.for_weight = waiting;
    parts.activations = std::max(0.0, held - resident - waiting);
    parts.transient = top - held;
  };
  for (int index = 0; index < row.size(); ++index) {
    if (!IsCompute(row[index].kind)) continue;
    const double with_copies = walk.Reach(index);
    reach(with_copies, with_copies, for_weight);
    ForEachPart(row[index], [&](const Action& part) {
      const double before = level, waited = for_weight;
      const double top = ApplyMemory(part, costs, level);
      const double kept =
          costs.memory_forward[part.stage] + costs.memory_input[part.stage];
      if (part.kind == ActionKind::kBackwardInput) for_weight += kept;
      if (part.kind == ActionKind::kBackwardWeight) for_weight -= kept;
      reach(top, std::max(before, level), level > before ? for_weight : waited);
    });
  }
  reach(level + rest.transient, level, 0);
  return {peak, parts};
}

// The messages that a rank must hold at once, when each is received as soon as
// it is made.
int BuffersOfRank(const Schedule& schedule, const ActionIndex& index,
                  const Clockwork& clockwork, int rank) {
  const std::vector<Action>& row = schedule.rows[rank];
  const auto is_remote = [&](const Message& message) {
    return schedule.placement[message.source] !=
           schedule.placement[message.destination];
  };
  std::vector<double> arrivals;
  for (const Action& action : row) {
    index.stages().ForEachInput(action, [&](const Message& input) {
      if (is_remote(input))
        arrivals.push_back(clockwork.Departure(input).value_or(0));
    });
  }
  std::ranges::sort(arrivals);
  int most = 0, used = 0, by_own_order = 0;
  const auto waiting = [&](double time) {
    return static_cast<int>(std::ranges::upper_bound(arrivals, time) -
                            arrivals.begin()) -
           used;
  };
  for (int i = 0; i < row.size(); ++i) {
    by_own_order += IsRecv(row[i].kind) - IsSend(row[i].kind);
    if (IsCompute(row[i].kind)) {
      const Interval& time = clockwork.time(index.node({rank, i}));
      int inputs = 0, outputs = 0;
      index.stages().ForEachInput(
          row[i], [&](const Message& each) { inputs += is_remote(each); });
      index.stages().ForEachOutput(
          row[i], [&](const Message& each) { outputs += is_remote(each); });
      most = std::max(most, waiting(time.start));
      used += inputs;
      most = std::max(most, waiting(time.end) + outputs);
      by_own_order += outputs - inputs;
    }
    if (IsMessage(row[i].kind))
      most = std::max(most, by_own_order + IsSend(row[i].kind));
  }
  return most;
}

std::vector<int> CapsOf(const OrderedCompute& compute) {
  const Schedule& schedule = compute.index.schedule();
  const Costs usual;
  Clockwork clockwork(compute.index, usual, nullptr);
  clockwork.Run(compute.order);
  std::vector<int> caps(schedule.num_ranks());
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    const int needed = BuffersOfRank(schedule, compute.index, clockwork, rank);
    caps[rank] = kLeastBuffers + std::max(0, needed - 2);
  }
  return caps;
}

}  // namespace

absl::StatusOr<std::vector<int>> BufferCaps(const Schedule& schedule) {
  PIPELOOM_ASSIGN_OR_RETURN(const OrderedCompute compute,
                            OrderCompute(schedule));
  return CapsOf(compute);
}

std::string TimeText(const Figures& figures, double time) {
  return Number(time) + (figures.has_units ? " ms" : "");
}

std::string StepTrend(const Figures& was, const Figures& now) {
  return Trend(was.step, now.step,
               [&](double time) { return TimeText(now, time); });
}

std::string MemoryTrend(const Figures& was, const Figures& now) {
  return Trend(was.most_memory(), now.most_memory(), [&](double memory) {
    return MemoryText(memory, now.has_units);
  });
}

absl::StatusOr<Timeline> Simulate(const Schedule& schedule, const Costs& costs,
                                  Queues queues) {
  PIPELOOM_ASSIGN_OR_RETURN(Simulation simulation,
                            RunSimulation(schedule, costs, queues));
  return std::move(simulation.timeline);
}

absl::StatusOr<Simulation> RunSimulation(const Schedule& schedule,
                                         const Costs& given, Queues queues,
                                         bool trace) {
  PIPELOOM_ASSIGN_OR_RETURN(OrderedCompute compute, OrderCompute(schedule));
  PIPELOOM_RETURN_IF_ERROR(CheckCosts(given, schedule.num_stages()));
  const std::vector<int>& placement = schedule.placement;
  const Costs costs =
      WithMessageOverhead(given, placement, compute.index.stages());
  const bool trains = HasBackward(schedule);
  const std::vector<MemoryParts> at_rest = MemoryAtRest(
      costs, placement, compute.index.stages(),
      costs.boundary.is_zero() ? std::vector<int>(schedule.num_ranks())
                               : CapsOf(compute),
      trains);
  const std::vector<double> updates =
      OptimizerSteps(trains ? costs : Costs(), placement, schedule.num_ranks());
  Timeline timeline;
  timeline.has_units = costs.has_units;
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
    double first = -1, last = 0, busy = 0;
    for (int i = 0; i < schedule.rows[rank].size(); ++i) {
      const Action& action = schedule.rows[rank][i];
      Interval& interval = timeline.rows[rank][i];
      if (IsMessage(action.kind)) {
        const double ready =
            clockwork.Departure(action.message()).value_or(last);
        const Message message = action.message();
        const bool is_known =
            std::min(message.source, message.destination) >= 0 &&
            std::max(message.source, message.destination) < placement.size();
        interval = {ready,
                    ready + (is_known ? costs.Delay(message, placement) : 0)};
      } else if (IsCopy(action.kind)) {
        interval = clockwork.copy_time(compute.index.node({rank, i}));
      } else if (!IsCompute(action.kind)) {
        interval = {last, last};
      } else {
        interval = clockwork.time(compute.index.node({rank, i}));
        if (first < 0) first = interval.start;
        last = interval.end;
        busy += costs.Duration(action);
      }
    }
    timeline.step = std::max(timeline.step, last);
    timeline.span = std::max(timeline.span, last - first + updates[rank]);
    timeline.optimizer_step = std::max(timeline.optimizer_step, updates[rank]);
    const auto [peak, parts] = PeakOfRow(
        schedule.rows[rank], timeline.rows[rank], costs, at_rest[rank]);
    if (compute.index.has_copies())
      timeline.host_memory.push_back(HostMemory(schedule.rows[rank], costs));
    timeline.peak_memory.push_back(peak);
    timeline.parts.push_back(parts);
    busiest = std::max(busiest, busy + updates[rank]);
  }
  timeline.step += timeline.optimizer_step;
  if (timeline.step > 0)
    timeline.bubble = std::max(0.0, 1 - busiest / timeline.step);
  return Simulation{std::move(compute.index), std::move(timeline),
                    graph.has_value(), std::move(departures)};
}

}  // namespace pipeloom

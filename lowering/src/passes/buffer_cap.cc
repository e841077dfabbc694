#include "lowering/src/passes/buffer_cap.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// How many messages an action takes from other ranks, and gives to them.
std::pair<int, int> RemoteMessages(const Schedule& schedule,
                                   const StageGraph& graph,
                                   const Action& action) {
  const auto count_into = [&](int& count) {
    return [&](const Message& message) {
      count += schedule.placement[message.source] !=
               schedule.placement[message.destination];
    };
  };
  std::pair<int, int> counts;
  graph.ForEachInput(action, count_into(counts.first));
  graph.ForEachOutput(action, count_into(counts.second));
  return counts;
}

// For each message, the action of its receiver, by its index among those that
// are no messages, that must have begun before there is room for it.
//
// `reference` itself meets these conditions, so they form no cycle.
MessageTable<int> FindGates(const Schedule& reference, const StageGraph& graph,
                            const std::vector<int>& caps) {
  MessageTable<int> gates(reference, kNone);
  for (int rank = 0; rank < reference.num_ranks(); ++rank) {
    const std::vector<Action>& row = reference.rows[rank];
    std::vector<Message> arrivals;
    // The action that frees the first buffer, the second, and so on.
    std::vector<int> frees;
    int most_waiting = 0;
    int most_outputs = 0;
    int index = 0;
    for (const Action& action : row) {
      if (IsRecv(action.kind)) arrivals.push_back(action.message());
      most_waiting =
          std::max<int>(most_waiting, arrivals.size() - frees.size());
      if (IsMessage(action.kind)) continue;
      const auto [inputs, outputs] = RemoteMessages(reference, graph, action);
      frees.insert(frees.end(), inputs, index++);
      most_outputs = std::max(most_outputs, outputs);
    }
    // One buffer is left for a receive to be allocated early.
    const int window = std::max(most_waiting, caps[rank] - most_outputs - 1);
    for (int turn = window; turn < arrivals.size(); ++turn)
      gates[arrivals[turn]] = frees[turn - window];
  }
  return gates;
}

// As PredictTiming(), but an action does not end before the gates of its
// messages have begun.
Timing PredictWithGates(const Schedule& compute, const StageGraph& graph,
                        const Costs& costs, const MessageTable<int>& gates) {
  constexpr double kUnknown = -1;
  Timing timing{{}, MessageTable<double>(compute, kUnknown), costs};
  std::vector<std::vector<Interval>>& rows = timing.timeline.rows;
  rows.resize(compute.num_ranks());

  // Starts or ends the rank's next action, if all that it waits for is known.
  const auto advance = [&](int rank) {
    std::vector<Interval>& times = rows[rank];
    bool known = true;
    if (times.empty() || times.back().end != kUnknown) {
      if (times.size() == compute.rows[rank].size()) return false;
      double start = times.empty() ? 0 : times.back().end;
      graph.ForEachInput(
          compute.rows[rank][times.size()], [&](const Message& input) {
            if (compute.placement[input.source] == rank) return;
            known = known && timing.ready[input] != kUnknown;
            start = std::max(start, timing.ready[input] +
                                        costs.Delay(input, compute.placement));
          });
      if (known) times.push_back({start, kUnknown});
      return known;
    }
    const Action& action = compute.rows[rank][times.size() - 1];
    double end = times.back().start + costs.Duration(action);
    graph.ForEachOutput(action, [&](const Message& output) {
      const int gate = gates[output];
      if (gate == kNone) return;
      const auto& theirs = rows[compute.placement[output.destination]];
      known = known && gate < theirs.size();
      if (known) end = std::max(end, theirs[gate].start + 1);
    });
    if (!known) return false;
    times.back().end = end;
    graph.ForEachOutput(
        action, [&](const Message& output) { timing.ready[output] = end; });
    return true;
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (int rank = 0; rank < compute.num_ranks(); ++rank) {
      while (advance(rank)) moved = true;
    }
  }
  return timing;
}

}  // namespace

std::vector<int> BuffersNeeded(const Schedule& placed, const StageGraph& graph,
                               int rank) {
  std::vector<int> needed;
  needed.reserve(placed.rows[rank].size());
  int held = 0;
  for (const Action& action : placed.rows[rank]) {
    const auto [inputs, outputs] = RemoteMessages(placed, graph, action);
    held += outputs - inputs + IsRecv(action.kind) - IsSend(action.kind);
    needed.push_back(held);
  }
  return needed;
}

absl::Status CheckBuffers(const Schedule& placed,
                          const std::vector<int>& caps) {
  const StageGraph graph(placed);
  int least = 0, cap = 0;
  for (int rank = 0; rank < placed.num_ranks(); ++rank) {
    for (const int held : BuffersNeeded(placed, graph, rank)) {
      if (held <= caps[rank] || held <= least) continue;
      least = held;
      cap = caps[rank];
    }
  }
  if (least == 0) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "a rank may hold %d message buffers, and the schedule needs %d", cap,
      least));
}

absl::StatusOr<Placement> PlaceWithin(const Schedule& compute,
                                      const Costs& costs,
                                      const std::vector<int>& caps) {
  PIPELOOM_ASSIGN_OR_RETURN(Timing usual, PredictTiming(compute, {}));
  Placement reference = {PlaceMessagesAt(compute, usual), std::move(usual)};
  const StageGraph graph(compute);
  Timing timing =
      PredictWithGates(compute, graph, InWholeNumbers(costs, compute),
                       FindGates(reference.schedule, graph, caps));
  Placement held_back = {PlaceMessagesAt(compute, timing), std::move(timing)};
  return CheckBuffers(held_back.schedule, caps).ok() ? std::move(held_back)
                                                     : std::move(reference);
}

}  // namespace pipeloom::internal

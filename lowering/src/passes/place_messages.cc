#include "pipeloom/lowering/place_messages.h"

#include <algorithm>
#include <vector>

#include "lowering/src/for_each_rank.h"
#include "lowering/src/passes/timing.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {
namespace internal {
namespace {

// A message's place in the total order. Both its ends compute the same one.
struct Place {
  double ready;
  // Of messages that are ready together, those of ranks 0-1, 2-3, ... go before
  // those of 1-2, 3-4, ..., so that each waits for one other and not for a
  // chain.
  int parity;
  int lower_rank;
  int higher_rank;
  Message message;

  friend auto operator<=>(const Place&, const Place&) = default;
};

// Returns the messages that `rank` sends or receives, in the total order.
std::vector<Place> MessagesOfRank(const Schedule& compute,
                                  const StageGraph& graph, const Timing& timing,
                                  int rank) {
  std::vector<Place> places;
  const auto add = [&](const Message& message) {
    const auto [lower, higher] =
        std::minmax(compute.placement[message.source],
                    compute.placement[message.destination]);
    if (lower != higher)
      places.push_back(
          {timing.ready[message], lower % 2, lower, higher, message});
  };
  for (const Action& action : compute.rows[rank]) {
    graph.ForEachInput(action, add);
    graph.ForEachOutput(action, add);
  }
  std::sort(places.begin(), places.end());
  return places;
}

}  // namespace

// The total order sorts compute by its start and messages by their producer's
// end, messages first at a tie.
Schedule PlaceMessagesAt(const Schedule& compute, const Timing& timing) {
  Schedule placed{compute.name, compute.num_microbatches, compute.placement,
                  compute.skips,
                  std::vector<std::vector<Action>>(compute.num_ranks())};
  const StageGraph graph(compute);
  const size_t size =
      static_cast<size_t>(compute.num_stages()) * compute.num_microbatches;
  ForEachRank(compute.num_ranks(), size, [&](int rank) {
    const std::vector<Place> places =
        MessagesOfRank(compute, graph, timing, rank);
    std::vector<Action>& row = placed.rows[rank];
    row.reserve(compute.rows[rank].size() + places.size());
    auto next = places.begin();
    const auto post_until = [&](double time) {
      for (; next != places.end() && next->ready <= time; ++next) {
        const bool sends = compute.placement[next->message.source] == rank;
        row.push_back(sends ? Action::Send(next->message)
                            : Action::Recv(next->message));
      }
    };
    for (int index = 0; index < compute.rows[rank].size(); ++index) {
      const Action& action = compute.rows[rank][index];
      const Interval& interval = timing.timeline.rows[rank][index];
      if (IsCompute(action.kind)) post_until(interval.start);
      row.push_back(action);
      if (IsCompute(action.kind)) post_until(interval.end);
    }
  });
  return placed;
}

}  // namespace internal

absl::StatusOr<Schedule> PlaceMessages(const Schedule& schedule,
                                       const Costs& costs) {
  const Schedule compute = WithoutMessages(schedule);
  PIPELOOM_ASSIGN_OR_RETURN(const internal::Timing timing,
                            internal::PredictTiming(compute, costs));
  return internal::PlaceMessagesAt(compute, timing);
}

}  // namespace pipeloom

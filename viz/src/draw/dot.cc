// A schedule as a graph: a lane for each rank, with its actions in order.

#include <algorithm>
#include <string>
#include <vector>

#include "viz/src/draw/formats.h"
#include "viz/src/draw/lane_graph.h"
#include "viz/src/draw/legend.h"

namespace pipeloom::viz {

std::string DrawDot(const Picture& picture) {
  // The width in points of a short action, and of the longest.
  constexpr double kUnit = 52;
  constexpr double kWidest = 6 * kUnit;
  using EdgeKind = LaneGraph::EdgeKind;

  const Schedule& schedule = *picture.schedule;
  const std::vector<bool> pale = PaleStages(schedule.placement);
  const double typical = picture.TypicalDuration();
  LaneGraph graph;
  graph.caption = {schedule.name,
                   DescribeShape(schedule) + "; " + DescribeFigures(picture)};
  for (const std::string& line : DescribeFaults(picture))
    graph.caption.push_back(line);

  // Each action's node, if it is shown.
  std::vector<std::vector<ActionRef>> nodes(schedule.num_ranks());
  for (const int rank : picture.ranks) {
    const int number = static_cast<int>(graph.lanes.size());
    LaneGraph::Lane& lane = graph.lanes.emplace_back();
    lane.rank = rank;
    lane.label = "rank " + std::to_string(rank);
    nodes[rank].resize(schedule.rows[rank].size());
    for (int index = 0; index < schedule.rows[rank].size(); ++index) {
      const Action& action = picture.action({rank, index});
      if (!picture.IsShown({rank, index})) continue;
      nodes[rank][index] = {number, static_cast<int>(lane.nodes.size())};
      lane.nodes.push_back(
          {.label = Label(schedule, action),
           .fill = IsMessage(action.kind)
                       ? "#ffffff"
                       : FillColor(action.kind, pale[action.stage]),
           .width = std::min(kWidest,
                             kUnit * picture.costs.Duration(action) / typical),
           .rounded = !IsCompute(action.kind),
           .at_fault = picture.IsSuspect({rank, index})});
    }
  }

  const auto connect = [&](ActionRef from, ActionRef to, EdgeKind kind) {
    if (nodes[from.rank].empty() || nodes[to.rank].empty()) return;
    from = nodes[from.rank][from.index];
    to = nodes[to.rank][to.index];
    if (from.rank != kNone && to.rank != kNone)
      graph.edges.push_back({from, to, kind});
  };
  for (const Link& link : picture.links) {
    if (link.send.rank != kNone && link.receive.rank != kNone) {
      connect(link.send, link.receive, EdgeKind::kMessage);
    } else {
      connect(link.producer, link.consumer, EdgeKind::kData);
    }
  }
  const std::vector<ActionRef>& cycle = picture.cycle;
  for (size_t i = 0; i < cycle.size(); ++i)
    connect(cycle[i], cycle[(i + 1) % cycle.size()], EdgeKind::kWait);
  return ToDot(graph);
}

}  // namespace pipeloom::viz

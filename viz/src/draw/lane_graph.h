// A Graphviz graph whose nodes stand in lanes, in order of time.
//
// Graphviz's own layouts keep neither lanes nor time, and take minutes on a few
// thousand nodes. So the graph carries its positions, and names the engine that
// keeps them.

#ifndef PIPELOOM_VIZ_SRC_DRAW_LANE_GRAPH_H_
#define PIPELOOM_VIZ_SRC_DRAW_LANE_GRAPH_H_

#include <string>
#include <vector>

#include "pipeloom/ir/schedule.h"

namespace pipeloom::viz {

struct LaneGraph {
  struct Node {
    std::string label;
    const char* fill = "#ffffff";
    // In points. A label that needs more room gets it.
    double width = 0;
    bool rounded = false;
    bool at_fault = false;
  };
  struct Lane {
    // Neighbouring lanes of one rank share a box.
    int rank = 0;
    std::string label;
    std::vector<Node> nodes;
  };
  enum class EdgeKind {
    kData,     // `to` starts after `from` ends
    kEvent,    // the same, from a record to its wait
    kMessage,  // a send and its receive
    kWait,     // part of a deadlock; it moves no node
  };
  struct Edge {
    // Each end is a lane and a place in it.
    ActionRef from;
    ActionRef to;
    EdgeKind kind = EdgeKind::kData;
  };

  // Lines of any text, to go above the lanes.
  std::vector<std::string> caption;
  std::vector<Lane> lanes;
  std::vector<Edge> edges;
};

std::string ToDot(const LaneGraph& graph);

}  // namespace pipeloom::viz

#endif  // PIPELOOM_VIZ_SRC_DRAW_LANE_GRAPH_H_

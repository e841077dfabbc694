#include "viz/src/draw/lane_graph.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "support/strings.h"
#include "support/text.h"
#include "viz/src/draw/arrange.h"
#include "viz/src/draw/strings.h"

namespace pipeloom::viz {
namespace {

// Lengths are in points.
constexpr double kCharacter = 6.2;
constexpr double kHeight = 24;
constexpr double kGap = 8;
constexpr double kPadding = 10;
constexpr double kLanePitch = 52;
constexpr double kRankPitch = 84;
constexpr int kCaptionWidth = 110;

using EdgeKind = LaneGraph::EdgeKind;

std::string Name(ActionRef node) {
  return absl::StrCat("n", node.rank, "_", node.index);
}

const char* StyleOf(EdgeKind kind) {
  switch (kind) {
    case EdgeKind::kData:
      return R"(class="data", color="#8c959f")";
    case EdgeKind::kEvent:
      return R"(class="event", color="#59636e", style=dashed)";
    case EdgeKind::kMessage:
      return R"(class="message", color="#0b5cad")";
    case EdgeKind::kWait:
      break;
  }
  return R"(class="wait", color="#c4151c", penwidth=2)";
}

class Layout {
 public:
  explicit Layout(const LaneGraph& graph) {
    double y = 0;
    for (size_t i = 0; i < graph.lanes.size(); ++i) {
      const LaneGraph::Lane& lane = graph.lanes[i];
      if (i > 0)
        y -= lane.rank == graph.lanes[i - 1].rank ? kLanePitch : kRankPitch;
      y_.push_back(y);
      gutter_ = std::max(gutter_, Length(lane.label) * kCharacter + kPadding);
      lengths_.emplace_back();
      for (const LaneGraph::Node& node : lane.nodes) {
        lengths_.back().push_back(
            std::max(node.width, Length(node.label) * kCharacter + 10 + kGap));
      }
    }
    for (double& lane : y_) lane += kHeight / 2 + kPadding - y;
    std::vector<Constraint> constraints;
    for (const auto& [from, to, kind] : graph.edges) {
      if (kind == EdgeKind::kWait) continue;
      // The two ends of a message, or of an event, may stand in one column.
      constraints.push_back(
          {from, to,
           kind == EdgeKind::kData ? lengths_[from.rank][from.index] : 0});
    }
    starts_ = Arrange(lengths_, std::move(constraints));
    right_ = kPadding + gutter_;
    for (int lane = 0; lane < starts_.size(); ++lane) {
      const ActionRef last{lane, static_cast<int>(starts_[lane].size()) - 1};
      if (last.index >= 0)
        right_ = std::max(right_, x(last) + width(last) / 2 + kPadding);
    }
  }

  double width(ActionRef node) const {
    return lengths_[node.rank][node.index] - kGap;
  }
  double x(ActionRef node) const {
    return kPadding + gutter_ + starts_[node.rank][node.index] +
           width(node) / 2;
  }
  double y(int lane) const { return y_[lane]; }
  double right() const { return right_; }

 private:
  std::vector<std::vector<double>> lengths_;
  std::vector<std::vector<double>> starts_;
  std::vector<double> y_;
  double gutter_ = 0;
  double right_ = 0;
};

// A curve that leaves and enters its nodes from above or below, so that it runs
// between the lanes and not through their nodes.
std::string Route(const Layout& layout, const LaneGraph::Edge& edge) {
  const double from_x = layout.x(edge.from), to_x = layout.x(edge.to);
  const double from_y = layout.y(edge.from.rank), to_y = layout.y(edge.to.rank);
  const bool same_lane = edge.from.rank == edge.to.rank;
  // A wait within a lane goes round the side that has fewer messages.
  const bool above = (edge.from.rank == 0) == (to_x < from_x);
  const double leave = (same_lane ? above : to_y > from_y) ? 1 : -1;
  const double enter = same_lane ? leave : -leave;
  // Edges in opposite directions, and a wait beside a message, stay apart.
  const double shift =
      edge.kind == EdgeKind::kWait && !same_lane ? 9 * leave : 0;
  const double start = from_y + leave * kHeight / 2;
  const double tip = to_y + enter * kHeight / 2;
  const double end = tip + enter * 6;
  const double bend =
      same_lane ? 14 : std::min(24.0, std::abs(end - start) / 2);
  return absl::StrFormat("e,%.1f,%.1f %.1f,%.1f %.1f,%.1f %.1f,%.1f %.1f,%.1f",
                         to_x + shift, tip, from_x + shift, start,
                         from_x + shift, start + leave * bend, to_x + shift,
                         end + enter * bend, to_x + shift, end);
}

void AppendLane(const LaneGraph::Lane& lane, int number, const Layout& layout,
                std::string& out) {
  absl::StrAppendFormat(
      &out,
      "    lane%d [label=\"%s\", shape=plain, style=\"\", fixedsize=false, "
      "pos=\"%.1f,%.1f\"];\n",
      number, DotText(lane.label),
      kPadding + Length(lane.label) * kCharacter / 2, layout.y(number));
  for (int index = 0; index < lane.nodes.size(); ++index) {
    const LaneGraph::Node& node = lane.nodes[index];
    const ActionRef ref{number, index};
    absl::StrAppendFormat(
        &out,
        "    %s [label=\"%s\", fillcolor=\"%s\", width=%.3f, "
        "pos=\"%.1f,%.1f\"%s%s];\n",
        Name(ref), DotText(node.label), node.fill, layout.width(ref) / 72,
        layout.x(ref), layout.y(number),
        node.rounded ? ", style=\"filled,rounded\"" : "",
        node.at_fault ? R"(, class="fault", color="#c4151c", penwidth=2.5)"
                      : "");
    if (index > 0) {
      absl::StrAppend(&out, "    ", Name({number, index - 1}), " -> ",
                      Name(ref), " [dir=none, color=\"#c5cdd8\"];\n");
    }
  }
}

}  // namespace

std::string ToDot(const LaneGraph& graph) {
  const Layout layout(graph);
  std::string caption;
  for (const std::string& paragraph : graph.caption) {
    for (const std::string& line : Wrap(Printable(paragraph), kCaptionWidth)) {
      absl::StrAppend(&caption, DotText(line), "\\l");
    }
  }
  std::string out = absl::StrFormat(
      "digraph pipeloom {\n"
      "  graph [layout=nop2, outputorder=edgesfirst, pad=0.15, "
      "bgcolor=white, fontname=monospace, fontsize=11,\n"
      "         labelloc=t, labeljust=l, label=\"%s \\l\"];\n"
      "  node [shape=box, style=filled, fixedsize=true, height=%.3f, "
      "color=\"#8c959f\", fontname=monospace, fontsize=10];\n"
      "  edge [arrowsize=0.6];\n",
      caption, kHeight / 72);
  for (int first = 0, end = 0; first < graph.lanes.size(); first = end) {
    const int rank = graph.lanes[first].rank;
    while (end < graph.lanes.size() && graph.lanes[end].rank == rank) ++end;
    absl::StrAppendFormat(
        &out,
        "  subgraph cluster_rank%d {\n"
        "    graph [label=\"\", style=filled, color=\"#f1f3f6\", "
        "bb=\"0,%.1f,%.1f,%.1f\"];\n",
        rank, layout.y(end - 1) - kHeight / 2 - kPadding, layout.right(),
        layout.y(first) + kHeight / 2 + kPadding);
    for (int lane = first; lane < end; ++lane)
      AppendLane(graph.lanes[lane], lane, layout, out);
    out += "  }\n";
  }
  for (const LaneGraph::Edge& edge : graph.edges) {
    absl::StrAppend(&out, "  ", Name(edge.from), " -> ", Name(edge.to), " [",
                    StyleOf(edge.kind), ", pos=\"", Route(layout, edge),
                    "\"];\n");
  }
  return out + "}\n";
}

}  // namespace pipeloom::viz

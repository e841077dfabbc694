#include "pipeloom/viz/print_plan.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "pipeloom/ir/plan_io.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/lowering/plan_checker.h"
#include "support/strings.h"
#include "support/text.h"
#include "viz/src/draw/lane_graph.h"
#include "viz/src/draw/legend.h"

namespace pipeloom {
namespace {

using viz::LaneGraph;

const char* CallOf(const Action& message) {
  return IsSend(message.kind) ? "ncclSend" : "ncclRecv";
}

// The step as it reads under the name of its stream.
std::string Describe(const Plan& plan, const PlanStep& step) {
  switch (step.kind) {
    case StepKind::kTransfer:
      return absl::StrFormat("%s(slot %d, peer %d)  %s", CallOf(step.action),
                             step.index, plan.Peer(step.action),
                             ToString(step.action));
    case StepKind::kShapes:
      return absl::StrFormat("%s(shapes, peer %d)  %s", CallOf(step.action),
                             plan.Peer(step.action), ToString(step.action));
    case StepKind::kAllReduce:
      return absl::StrCat("ncclAllReduce(",
                          ToString(plan.collectives[step.index]), ")");
    case StepKind::kPrepare:
      return "prepare " + ToString(plan.collectives[step.index]);
    case StepKind::kFinish:
      return "finish " + ToString(plan.collectives[step.index]);
    case StepKind::kRecord:
      return absl::StrCat("record event ", step.index);
    case StepKind::kWait:
      return absl::StrCat("wait for event ", step.index);
    default:
      return ToString(step);
  }
}

// "queue 1 (to rank 2)"
std::string DescribeQueue(int rank, int queue, Link link) {
  const bool sends = link.source == rank;
  return absl::StrFormat("queue %d (%s rank %d)", queue, sends ? "to" : "from",
                         sends ? link.destination : link.source);
}

std::string DescribePlan(const Plan& plan) {
  Schedule shape{.num_microbatches = plan.num_microbatches,
                 .placement = plan.placement,
                 .skips = plan.skips};
  shape.rows.resize(plan.num_ranks());
  return absl::StrFormat("%s; plan %016x", viz::DescribeShape(shape),
                         Digest(plan));
}

bool Copies(const RankPlan& program) {
  return std::ranges::count(program.steps, StreamId::kCopy, &PlanStep::stream) >
         0;
}

void AppendRank(const Plan& plan, int rank, bool color, std::string& out) {
  const RankPlan& program = plan.ranks[rank];
  const std::vector<int> stages = StagesOfRank(plan.placement, rank);
  absl::StrAppend(
      &out, "\n",
      Styled(absl::StrCat("rank ", rank, ": ",
                          stages.size() == 1 ? "stage " : "stages ",
                          absl::StrJoin(stages, " "), "; ",
                          Count(program.steps.size(), "step", "steps"), ", ",
                          Count(program.num_events, "event", "events"), ", ",
                          Count(program.num_slots, "slot", "slots")),
             "1", color),
      "\n");
  const std::map<int, Link> links = LinksOfQueues(plan, rank);
  std::vector<std::string> queues = {"queue 0 (all-reduces)"};
  for (const auto& [queue, link] : links)
    queues.push_back(DescribeQueue(rank, queue, link));
  if (!links.empty()) absl::StrAppend(&out, absl::StrJoin(queues, ", "), "\n");
  size_t column = 16;
  for (const PlanStep& step : program.steps) {
    if (step.stream == StreamId::kCompute)
      column = std::max(column, Describe(plan, step).size() + 2);
  }
  const int digits = std::max(4, Length(absl::StrCat(program.steps.size())));
  absl::StrAppend(
      &out,
      Styled(absl::StrFormat(
                 "%*s  %-*s%s", digits, "step", column, "compute stream",
                 absl::StrCat(links.empty() ? "comm stream" : "queues",
                              Copies(program) ? ", and copy stream" : "")),
             "4", color),
      "\n");
  bool in_group = false;
  for (size_t i = 0; i < program.steps.size(); ++i) {
    const PlanStep& step = program.steps[i];
    const auto line = [&](const std::string& number, const std::string& text,
                          const char* style) {
      std::string queue = step.stream == StreamId::kCopy ? "copy: " : "";
      if (step.stream == StreamId::kComm && !links.empty())
        queue = absl::StrCat(step.queue, ": ");
      absl::StrAppendFormat(&out, "%*s  %*s%s%s\n", digits, number,
                            step.stream == StreamId::kCompute ? 0 : column, "",
                            queue, Styled(text, style, color));
    };
    const bool grouped = step.kind == StepKind::kTransfer;
    const bool calls = StreamOf(step.kind) != StreamId::kCompute;
    if (grouped && !in_group) line("", "ncclGroupStart()", "36");
    line(absl::StrCat(i), (grouped ? "  " : "") + Describe(plan, step),
         calls                             ? "1;36"
         : step.kind == StepKind::kCompute ? "1"
                                           : "2");
    in_group = grouped && step.group_continues;
    if (grouped && !in_group) line("", "ncclGroupEnd()", "36");
  }
}

LaneGraph::Node NodeOf(const Plan& plan, const PlanStep& step,
                       const std::vector<bool>& pale) {
  const auto small = [&](const char* verb) {
    return LaneGraph::Node{.label = absl::StrCat(verb, step.index),
                           .rounded = true};
  };
  switch (step.kind) {
    case StepKind::kCompute:
      return {.label = ToString(step.action),
              .fill = viz::FillColor(step.action.kind, pale[step.action.stage]),
              .width = 52};
    case StepKind::kTransfer:
      return {.label = absl::StrCat(CallOf(step.action), " ",
                                    ToString(step.action), " s", step.index),
              .fill = "#dbeafe"};
    case StepKind::kHold:
      return small("hold s");
    case StepKind::kAllocate:
      return small("alloc s");
    case StepKind::kRelease:
      return small("free s");
    case StepKind::kRecord:
      return small("record e");
    case StepKind::kWait:
      return small("wait e");
    default:
      return {.label = Describe(plan, step), .fill = "#dddddd"};
  }
}

// A lane for each stream of each rank.
LaneGraph GraphOf(const Plan& plan, const std::vector<int>& ranks) {
  using EdgeKind = LaneGraph::EdgeKind;
  LaneGraph graph;
  graph.caption = {plan.name, DescribePlan(plan),
                   "s is a slot and e an event; dashed arrows go from a record "
                   "to its wait, blue ones from a send to its receive"};
  const std::vector<bool> pale = viz::PaleStages(plan.placement);
  std::map<Message, LaneGraph::Edge> messages;
  for (const int rank : ranks) {
    const int first = static_cast<int>(graph.lanes.size());
    for (const StreamId stream : {StreamId::kCompute, StreamId::kComm}) {
      graph.lanes.push_back(
          {rank, absl::StrCat("rank ", rank, " ", ToString(stream))});
    }
    std::map<int, int> lane_of_queue = {{0, first + 1}};
    for (const auto& [queue, link] : LinksOfQueues(plan, rank)) {
      lane_of_queue[queue] = static_cast<int>(graph.lanes.size());
      graph.lanes.push_back({rank, DescribeQueue(rank, queue, link)});
    }
    const int lane_of_copies = static_cast<int>(graph.lanes.size());
    if (Copies(plan.ranks[rank]))
      graph.lanes.push_back({rank, absl::StrCat("rank ", rank, " copy")});
    std::map<int, ActionRef> records;
    for (const PlanStep& step : plan.ranks[rank].steps) {
      const int lane = step.stream == StreamId::kCompute ? first
                       : step.stream == StreamId::kCopy
                           ? lane_of_copies
                           : lane_of_queue[step.queue];
      std::vector<LaneGraph::Node>& nodes = graph.lanes[lane].nodes;
      const ActionRef node{lane, static_cast<int>(nodes.size())};
      nodes.push_back(NodeOf(plan, step, pale));
      if (step.kind == StepKind::kRecord) records[step.index] = node;
      if (step.kind == StepKind::kWait && records.contains(step.index))
        graph.edges.push_back({records[step.index], node, EdgeKind::kEvent});
      if (step.kind == StepKind::kTransfer) {
        LaneGraph::Edge& edge = messages[step.action.message()];
        (IsSend(step.action.kind) ? edge.from : edge.to) = node;
      }
    }
  }
  for (const auto& [message, edge] : messages) {
    if (edge.from.rank != kNone && edge.to.rank != kNone)
      graph.edges.push_back({edge.from, edge.to, EdgeKind::kMessage});
  }
  return graph;
}

}  // namespace

absl::StatusOr<std::string> PrintPlan(const Plan& plan,
                                      const PrintPlanOptions& options) {
  std::string bytes;
  PIPELOOM_RETURN_IF_ERROR(
      PrintPlan(plan, options, [&](std::string_view piece) {
        bytes += piece;
        return absl::OkStatus();
      }));
  return bytes;
}

absl::Status PrintPlan(const Plan& plan, const PrintPlanOptions& options,
                       const ByteSink& sink) {
  if (const absl::Status checked = CheckPlan(plan); !checked.ok())
    return absl::FailedPreconditionError(checked.message());
  PIPELOOM_ASSIGN_OR_RETURN(const std::vector<int> ranks,
                            options.ranks.AmongRanks(plan.num_ranks()));
  switch (options.format) {
    case OutputFormat::kText: {
      std::string out = Styled(
          absl::StrCat(Printable(plan.name), plan.name.empty() ? "" : "  ",
                       DescribePlan(plan)),
          "1", options.color);
      out += '\n';
      for (const int rank : ranks) {
        AppendRank(plan, rank, options.color, out);
        PIPELOOM_RETURN_IF_ERROR(sink(std::exchange(out, {})));
      }
      return absl::OkStatus();
    }
    case OutputFormat::kDot:
      return sink(viz::ToDot(GraphOf(plan, ranks)));
    case OutputFormat::kJson:
    case OutputFormat::kProto: {
      const PlanFormat format = options.format == OutputFormat::kJson
                                    ? PlanFormat::kJson
                                    : PlanFormat::kProto;
      if (options.ranks.all()) return StreamPlan(plan, format, sink);
      Plan share = plan;
      share.ranks.assign(plan.num_ranks(), {});
      for (const int rank : ranks) share.ranks[rank] = plan.ranks[rank];
      return StreamPlan(share, format, sink);
    }
    default:
      return absl::InvalidArgumentError(
          absl::StrCat("a plan cannot be written as ", ToString(options.format),
                       "; use text, json, proto or dot"));
  }
}

}  // namespace pipeloom

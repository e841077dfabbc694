#include "executor/src/startup/connect.h"

#include <algorithm>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "executor/src/agreement/forum.h"
#include "executor/src/startup/all_gather.h"
#include "executor/src/transports/peers.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

absl::Status CannotConnect(const std::string& what, const absl::Status& cause) {
  // A peer's own failure says it all.
  if (cause.ok() || absl::IsAborted(cause)) return cause;
  return {cause.code(),
          absl::StrCat("cannot connect ", what, ": ", cause.message())};
}

// Each source makes the ids of its links. Returns all, in the order of `links`.
absl::StatusOr<std::vector<std::string>> ShareLinkIds(
    const std::vector<Link>& links, Transport& pipeline, Streams& streams) {
  std::string mine;
  for (const Link& link : links) {
    if (link.source != pipeline.rank()) continue;
    const absl::StatusOr<std::string> id = pipeline.NewLinkId();
    PIPELOOM_RETURN_IF_ERROR(CannotConnect(ToString(link), id.status()));
    absl::StrAppend(&mine, absl::Base64Escape(*id), " ");
  }
  PIPELOOM_ASSIGN_OR_RETURN(std::vector<std::string> all,
                            AllGather(mine, pipeline, streams));
  std::vector<std::string> ids;
  for (const Link& link : links) {
    std::string& left = all[link.source];
    const size_t end = left.find(' ');
    absl::Base64Unescape(left.substr(0, end), &ids.emplace_back());
    left.erase(0, end + 1);
  }
  return ids;
}

// Opening a link holds both its hosts, so all ranks keep to one order. In this
// one, a chain of any length needs only a few rounds.
absl::Status OpenLinks(std::vector<Link> links, Transport& pipeline,
                       Streams& streams, Watchdog& watchdog) {
  std::ranges::stable_sort(links, {}, [](Link link) {
    return std::min(link.source, link.destination) % 2;
  });
  PIPELOOM_ASSIGN_OR_RETURN(const std::vector<std::string> ids,
                            ShareLinkIds(links, pipeline, streams));
  for (int index = 0; index < links.size(); ++index) {
    const Link link = links[index];
    if (link.source != pipeline.rank() && link.destination != pipeline.rank())
      continue;
    watchdog.SetActivity(absl::StrCat("connecting ", ToString(link)));
    const auto open = [&]() -> absl::Status {
      PIPELOOM_ASSIGN_OR_RETURN(const std::shared_ptr<Transport> queue,
                                pipeline.OpenLink(link, ids[index]));
      watchdog.Add(queue);
      streams.AddLink(link, queue);
      PIPELOOM_RETURN_IF_ERROR(queue->Connect({{0, 1}}));
      return streams.Drain(queue->stream());
    };
    PIPELOOM_RETURN_IF_ERROR(CannotConnect(ToString(link), open()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ConnectLinks(const Plan& plan, const Agreement& agreement,
                          Transport& pipeline, Transport* hosts,
                          Streams& streams, Watchdog& watchdog) {
  std::set<Link> shared;
  std::set<Link> queued;
  for (const RankPlan& rank : plan.ranks) {
    for (const PlanStep& step : rank.steps) {
      if (step.kind == StepKind::kTransfer)
        (step.queue == 0 ? shared : queued).insert(plan.LinkOf(step.action));
    }
  }
  for (const auto& [name, stages] : agreement.tied) {
    for (int source : stages) {
      for (int destination : stages) {
        const Link link = {plan.placement[source], plan.placement[destination]};
        if (link.source != link.destination) shared.insert(link);
      }
    }
  }
  std::set<Link> of_hosts = shared;
  of_hosts.insert(queued.begin(), queued.end());
  for (const Link& link : Forum::Links(pipeline.size())) of_hosts.insert(link);
  if (hosts == &pipeline) shared = of_hosts;
  const std::vector<Link> links(shared.begin(), shared.end());
  const std::set<int> peers = PeersOf(pipeline.rank(), links);
  const std::string what =
      peers.empty() ? "the pipeline"
                    : absl::StrCat("its links with rank ",
                                   absl::StrJoin(peers, " and rank "));
  watchdog.SetActivity(absl::StrCat("connecting ", what));
  absl::Status status = pipeline.Connect(links);
  if (status.ok()) status = streams.Drain(pipeline.stream());
  if (status.ok() && hosts != nullptr && hosts != &pipeline)
    status = hosts->Connect(std::vector(of_hosts.begin(), of_hosts.end()));
  PIPELOOM_RETURN_IF_ERROR(CannotConnect(what, status));
  if (queued.empty()) return absl::OkStatus();
  return OpenLinks({queued.begin(), queued.end()}, pipeline, streams, watchdog);
}

}  // namespace pipeloom::internal

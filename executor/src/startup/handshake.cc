#include "executor/src/startup/handshake.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "executor/src/gradients/account.h"
#include "executor/src/run/layout.h"
#include "executor/src/startup/all_gather.h"
#include "executor/src/startup/setup.h"
#include "flight/cause.h"
#include "pipeloom/executor/transports/world.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// Lines of tab-separated fields, so that every version can read every other's.
// A line's first field says what it is.
using Line = std::vector<std::string>;
using Greeting = std::vector<Line>;

// A line of two fields and an optional remark, on which all ranks must agree.
Line Setting(const std::string& name, const std::string& value,
             const std::string& remark = "") {
  return {"setting", name, value, remark};
}

std::string Serialize(const Greeting& greeting) {
  std::string text;
  for (const Line& line : greeting) {
    for (const std::string& field : line)
      absl::StrAppend(&text, absl::CEscape(field),
                      &field == &line.back() ? "\n" : "\t");
  }
  return text;
}

Greeting Parse(const std::string& text) {
  Greeting greeting;
  for (const absl::string_view row :
       absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    Line& line = greeting.emplace_back();
    for (const absl::string_view field : absl::StrSplit(row, '\t'))
      absl::CUnescape(field, &line.emplace_back());
    line.resize(std::max<size_t>(line.size(), 4));
  }
  return greeting;
}

absl::StatusOr<std::vector<Greeting>> Gather(const Greeting& mine,
                                             Transport& transport,
                                             Streams& streams) {
  PIPELOOM_ASSIGN_OR_RETURN(const std::vector<std::string> texts,
                            AllGather(Serialize(mine), transport, streams));
  std::vector<Greeting> greetings(texts.size());
  std::ranges::transform(texts, greetings.begin(), Parse);
  return greetings;
}

// Settings come first in a greeting, the version before all others.
absl::Status CompareSettings(const std::vector<Greeting>& greetings,
                             const std::string& group) {
  const auto describe = [](const Line& line) {
    return line[3].empty() ? line[2]
                           : absl::StrCat(line[3], " (", line[2], ")");
  };
  const Greeting& first = greetings[0];
  for (int index = 0; index < first.size() && first[index][0] == "setting";
       ++index) {
    for (int rank = 1; rank < greetings.size(); ++rank) {
      const Line theirs = index < greetings[rank].size()
                              ? greetings[rank][index]
                              : Setting("", "none");
      if (theirs[2] == first[index][2]) continue;
      return flight::WithCause(
          absl::FailedPreconditionError(
              absl::StrFormat("the ranks of %s disagree on %s: rank 0 has %s, "
                              "and rank %d has %s",
                              group, first[index][1], describe(first[index]),
                              rank, describe(theirs))),
          flight::kRanksDisagree);
    }
  }
  return absl::OkStatus();
}

absl::Status Greet(const Greeting& mine, const CoupledGroup& group,
                   Streams& streams) {
  PIPELOOM_ASSIGN_OR_RETURN(const std::vector<Greeting> greetings,
                            Gather(mine, group.transport, streams));
  return CompareSettings(greetings, group.name);
}

Line PlanSetting(const Plan& plan) {
  return Setting("the schedule or its costs",
                 absl::StrFormat("Plan %016x", Digest(plan)), plan.name);
}

Greeting CommonSettings(const Plan& plan, const ExecutorOptions& options) {
  const auto on_or_off = [](bool on) { return on ? "on" : "off"; };
  return {
      Setting("pipeloom's version", PIPELOOM_VERSION),
      Setting("shapes",
              options.shapes == Shapes::kStatic ? "static" : "dynamic"),
      Setting("share_loss", on_or_off(options.share_loss)),
      Setting("share_over_wrappers", on_or_off(options.share_over_wrappers)),
      Setting("the number of replicas",
              absl::StrCat(options.data_parallel ? options.data_parallel->size()
                                                 : 0)),
      Setting("the number of shard groups",
              absl::StrCat(options.shard_groups.size())),
      Setting("streams",
              options.streams ? ToString(*options.streams) : "the default"),
      Setting("max_message_buffers",
              options.max_message_buffers
                  ? absl::StrCat(*options.max_message_buffers)
                  : "the default"),
      PlanSetting(plan),
      Setting("measure_costs", options.measure_costs
                                   ? on_or_off(*options.measure_costs)
                                   : "the default"),
      Setting("first_step", absl::StrCat(options.first_step)),
      Setting("check_ties", on_or_off(options.check_ties)),
      Setting("check_rows", on_or_off(options.check_rows)),
      Setting("check_updates", on_or_off(options.check_updates)),
      Setting("seeding", on_or_off(options.seed.has_value())),
  };
}

bool GroupsSpanTheJob(const ExecutorOptions& options) {
  std::vector<Transport*> groups;
  for (const auto& each : TransportsOf(options)) groups.push_back(each.get());
  double spanned = 1;
  for (const Transport* group : GridOf(groups)) spanned *= group->size();
  return spanned >= options.job_size.value_or(LaunchedRanks());
}

void DescribeReplicas(const ExecutorOptions& options, bool has_last_stage,
                      Greeting& mine) {
  int size = 1;
  int index = 0;
  for (const Transport* group : ReplicaGridOf(options)) {
    size *= group->size();
    index = index * group->size() + group->rank();
  }
  mine.push_back({"grid", absl::StrCat(size), absl::StrCat(index),
                  has_last_stage ? "last" : ""});
  if (has_last_stage && (options.reduction == Reduction::kAuto ||
                         options.reduction == Reduction::kMean ||
                         options.reduction == Reduction::kTokenMean)) {
    mine.push_back({"weighs replicas"});
  }
}

int ToNumber(const std::string& text) {
  int number = 0;
  return absl::SimpleAtoi(text, &number) ? number : 0;
}

void ReadReplicas(const std::vector<Greeting>& greetings,
                  Agreement& agreement) {
  int of_last_stage = 1;
  for (const Greeting& greeting : greetings) {
    for (const Line& line : greeting) {
      agreement.weighs_replicas |= line[0] == "weighs replicas";
      if (line[0] == "executor")
        agreement.executor = std::max(agreement.executor, ToNumber(line[1]));
      if (line[0] != "grid") continue;
      if (line[3] == "last") of_last_stage = ToNumber(line[1]);
      if (ToNumber(line[1]) <= agreement.num_replicas) continue;
      agreement.num_replicas = ToNumber(line[1]);
      agreement.replica = ToNumber(line[2]);
    }
  }
  agreement.last_stage_has_replicas = of_last_stage == agreement.num_replicas;
}

void DescribeTies(const std::vector<Stage>& stages,
                  const ExecutorOptions& options, Greeting& mine) {
  for (const Stage& stage : stages) {
    for (const auto& [name, weight] : stage.tied) {
      std::string text = ToString(SpecOf(weight));
      if (const auto type =
              weight.requires_grad() ? weight.grad_dtype() : std::nullopt;
          type && type != weight.scalar_type()) {
        absl::StrAppend(&text, " of ", c10::toString(*type));
      }
      const std::string sharding = Describe(weight, {}, options).sharding;
      mine.push_back(
          {"tied", name, absl::StrCat(stage.index),
           sharding.empty() ? text : absl::StrCat(text, ", ", sharding)});
    }
  }
}

// What this rank's transports cannot do, and what its stages need of them.
void DescribeTransports(const ExecutorOptions& options, Streams& streams,
                        Greeting& mine) {
  const TransportFeatures features = options.transport->features();
  if (!features.links) mine.push_back({"no links"});
  if (!features.host_channel) mine.push_back({"no host channel"});
  if (!streams.HasClock()) mine.push_back({"no clock"});
  if (options.data_parallel != nullptr) mine.push_back({"replicas"});
  if (GroupsSpanTheJob(options)) mine.push_back({"spans the job"});
  absl::Status overlap;
  for (const auto& transport : TransportsOf(options))
    overlap.Update(transport->CheckOverlap());
  if (!overlap.ok())
    mine.push_back({"unordered", std::string(overlap.message())});
  for (const ShardGroup& group : options.shard_groups) {
    if (group.transport->size() > 1) mine.push_back({"collectives"});
  }
  for (const StageGroup& group : options.stage_groups) {
    if (group.only_reduces) mine.push_back({"replicas"});
    if (group.transport->size() > 1 && group.transport->stream())
      mine.push_back({group.only_reduces ? "reductions" : "collectives"});
  }
}

void ChooseHowToRun(const std::vector<Greeting>& greetings,
                    const Schedule& schedule, const ExecutorOptions& options,
                    Agreement& agreement) {
  std::map<std::string, std::string> said;
  for (const Greeting& greeting : greetings) {
    for (const Line& line : greeting) said.emplace(line[0], line[1]);
  }
  agreement.keeps_pairs = said.contains("runs pairs");
  agreement.checks_rows =
      options.check_rows && !said.contains("microbatch mean");
  agreement.has_replicas =
      said.contains("replicas") || agreement.num_replicas > 1;
  agreement.can_measure = !said.contains("no clock") &&
                          schedule.num_ranks() > 1 && !HasMessages(schedule);
  agreement.replicas_apart =
      said.contains("replicas") && !HasBackward(schedule);
  agreement.measures =
      agreement.can_measure &&
      options.measure_costs.value_or(!agreement.replicas_apart &&
                                     said.contains("spans the job"));
  const bool alone = options.transport->size() == 1;
  agreement.host_channel = options.shapes == Shapes::kDynamic && !alone &&
                           !said.contains("no host channel");
  if (!alone && !said.contains("no links")) {
    agreement.streams = options.streams.value_or(
        said.contains("unordered") ? StreamMode::kOne : StreamMode::kLink);
  }
  // Whoever asks for a queue for each link has accepted unordered work.
  if (!said.contains("unordered") || agreement.streams == StreamMode::kLink ||
      (alone && options.data_parallel == nullptr)) {
    return;
  }
  agreement.unordered = said["unordered"];
  if (said.contains("reductions")) agreement.fence = Fence::kReductions;
  if (said.contains("collectives")) agreement.fence = Fence::kAll;
}

absl::StatusOr<Agreement> ReadStages(const std::vector<Greeting>& greetings) {
  Agreement agreement;
  std::map<std::string, const Line*> first_copy;
  for (const Greeting& greeting : greetings) {
    for (const Line& line : greeting) {
      agreement.sharding.unshard |= line[0] == "unshard";
      agreement.sharding.reduce_grad |= line[0] == "reduce_grad";
      uint64_t draw = 0;
      if (line[0] == "draw" && absl::SimpleAtoi(line[1], &draw))
        agreement.run_id = (agreement.run_id * 0x9e3779b97f4a7c15 + draw) | 1;
      int stage = 0;
      if (line[0] != "tied" || !absl::SimpleAtoi(line[2], &stage)) continue;
      const Line& first = *first_copy.emplace(line[1], &line).first->second;
      if (first[3] != line[3]) {
        return absl::FailedPreconditionError(absl::StrFormat(
            "tied weight \"%s\" is %s on stage %s, and %s on stage %s", line[1],
            first[3], first[2], line[3], line[2]));
      }
      agreement.tied[line[1]].push_back(stage);
    }
  }
  for (auto& [name, stages] : agreement.tied) {
    std::ranges::sort(stages);
    if (stages.size() > 1) continue;
    return absl::FailedPreconditionError(
        absl::StrFormat("only stage %d has a tied weight named \"%s\"; every "
                        "copy must use the same name",
                        stages[0], name));
  }
  return agreement;
}

}  // namespace

absl::StatusOr<Agreement> GreetPipeline(const Schedule& schedule,
                                        const Plan& plan,
                                        const std::vector<Stage>& stages,
                                        const ExecutorOptions& options,
                                        int executor, Streams& streams) {
  Greeting mine = CommonSettings(plan, options);
  mine.push_back(Setting(
      "which replica they are",
      absl::StrCat(options.data_parallel ? options.data_parallel->rank() : 0)));
  mine.push_back({"draw", absl::StrCat(std::random_device()())});
  DescribeTransports(options, streams, mine);
  if (options.reduction == Reduction::kMicrobatchMean)
    mine.push_back({"microbatch mean"});
  if (options.run_overlapped) mine.push_back({"runs pairs"});
  for (const Stage& stage : stages) {
    if (stage.unshard || stage.reshard) mine.push_back({"unshard"});
    if (stage.reduce_grad) mine.push_back({"reduce_grad"});
  }
  mine.push_back({"executor", absl::StrCat(executor)});
  DescribeTies(stages, options, mine);
  DescribeReplicas(
      options, schedule.placement.back() == options.transport->rank(), mine);
  PIPELOOM_ASSIGN_OR_RETURN(const std::vector<Greeting> greetings,
                            Gather(mine, *options.transport, streams));
  PIPELOOM_RETURN_IF_ERROR(CompareSettings(greetings, "the pipeline"));
  PIPELOOM_ASSIGN_OR_RETURN(Agreement agreement, ReadStages(greetings));
  ReadReplicas(greetings, agreement);
  ChooseHowToRun(greetings, schedule, options, agreement);
  return agreement;
}

absl::Status GreetTies(const std::vector<Stage>& stages,
                       const ExecutorOptions& options, Streams& streams) {
  Greeting mine;
  DescribeTies(stages, options, mine);
  PIPELOOM_ASSIGN_OR_RETURN(const std::vector<Greeting> greetings,
                            Gather(mine, *options.transport, streams));
  return ReadStages(greetings).status();
}

absl::Status GreetGroups(const Plan& plan, const Tensors& weights,
                         const Agreement& agreement,
                         const ExecutorOptions& options, Streams& streams) {
  Greeting mine = CommonSettings(plan, options);
  mine.push_back(Setting("their rank in the pipeline",
                         absl::StrCat(options.transport->rank())));
  const Line measures =
      Setting("whether to measure costs", agreement.measures ? "yes" : "no");
  for (const CoupledGroup& group : CoupledGroupsOf(options)) {
    if (!group.same_plan && agreement.replicas_apart && !agreement.measures)
      continue;
    Greeting greeting = group.same_plan ? mine : Greeting();
    greeting.push_back(measures);
    greeting.push_back(Setting("whether the loss weighs replicas",
                               agreement.weighs_replicas ? "yes" : "no"));
    if (&group.transport == options.data_parallel.get()) {
      greeting.push_back(Setting("the number of weights and buffers",
                                 absl::StrCat(weights.size())));
      for (int index = 0; index < weights.size(); ++index) {
        greeting.push_back(Setting(absl::StrCat("weight ", index),
                                   ToString(SpecOf(weights[index]))));
      }
    }
    PIPELOOM_RETURN_IF_ERROR(Greet(greeting, group, streams));
  }
  return absl::OkStatus();
}

absl::Status ComparePlans(const Plan& plan, const ExecutorOptions& options,
                          Streams& streams) {
  const Greeting mine = {PlanSetting(plan)};
  PIPELOOM_RETURN_IF_ERROR(
      Greet(mine, {*options.transport, "the pipeline"}, streams));
  for (const CoupledGroup& group : CoupledGroupsOf(options)) {
    if (group.same_plan) PIPELOOM_RETURN_IF_ERROR(Greet(mine, group, streams));
  }
  return absl::OkStatus();
}

}  // namespace pipeloom::internal

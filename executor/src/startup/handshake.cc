#include "executor/src/startup/handshake.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cstdint>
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
#include "executor/src/run/layout.h"
#include "executor/src/startup/all_gather.h"
#include "flight/cause.h"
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

Greeting CommonSettings(const Plan& plan, const ExecutorOptions& options) {
  const auto on_or_off = [](bool on) { return on ? "on" : "off"; };
  return {
      Setting("pipeloom's version", PIPELOOM_VERSION),
      Setting("shapes",
              options.shapes == Shapes::kStatic ? "static" : "dynamic"),
      Setting("share_loss", on_or_off(options.share_loss)),
      Setting("the number of replicas",
              absl::StrCat(options.data_parallel ? options.data_parallel->size()
                                                 : 0)),
      Setting("the number of shard groups",
              absl::StrCat(options.shard_groups.size())),
      Setting("the schedule or its costs",
              absl::StrFormat("Plan %016x", Digest(plan)), plan.name),
      Setting("first_step", absl::StrCat(options.first_step)),
      Setting("seeding", on_or_off(options.seed.has_value())),
  };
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

absl::StatusOr<Agreement> GreetPipeline(const Plan& plan,
                                        const std::vector<Stage>& stages,
                                        const ExecutorOptions& options,
                                        Streams& streams) {
  Greeting mine = CommonSettings(plan, options);
  mine.push_back(Setting(
      "which replica they are",
      absl::StrCat(options.data_parallel ? options.data_parallel->rank() : 0)));
  mine.push_back({"draw", absl::StrCat(std::random_device()())});
  for (const Stage& stage : stages) {
    if (stage.unshard || stage.reshard) mine.push_back({"unshard"});
    if (stage.reduce_grad) mine.push_back({"reduce_grad"});
    for (const auto& [name, weight] : stage.tied) {
      mine.push_back(
          {"tied", name, absl::StrCat(stage.index), ToString(SpecOf(weight))});
    }
  }
  PIPELOOM_ASSIGN_OR_RETURN(const std::vector<Greeting> greetings,
                            Gather(mine, *options.transport, streams));
  PIPELOOM_RETURN_IF_ERROR(CompareSettings(greetings, "the pipeline"));
  return ReadStages(greetings);
}

absl::Status GreetGroups(const Plan& plan, const Weights& weights,
                         const ExecutorOptions& options, Streams& streams) {
  Greeting mine = CommonSettings(plan, options);
  mine.push_back(Setting("their rank in the pipeline",
                         absl::StrCat(options.transport->rank())));
  const auto greet = [&](const Greeting& greeting, Transport& transport,
                         const std::string& group) -> absl::Status {
    PIPELOOM_ASSIGN_OR_RETURN(const std::vector<Greeting> greetings,
                              Gather(greeting, transport, streams));
    return CompareSettings(greetings, group);
  };
  if (options.data_parallel != nullptr) {
    Greeting with_weights = mine;
    with_weights.push_back(
        Setting("the number of weights", absl::StrCat(weights.all.size())));
    for (int index = 0; index < weights.all.size(); ++index) {
      with_weights.push_back(Setting(absl::StrCat("weight ", index),
                                     ToString(SpecOf(weights.all[index]))));
    }
    PIPELOOM_RETURN_IF_ERROR(
        greet(with_weights, *options.data_parallel, "the data-parallel group"));
  }
  for (int index = 0; index < options.shard_groups.size(); ++index) {
    PIPELOOM_RETURN_IF_ERROR(greet(mine, *options.shard_groups[index].transport,
                                   absl::StrCat("shard group ", index)));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> GatherBytes(const std::string& bytes,
                                                     Transport& transport,
                                                     Streams& streams) {
  PIPELOOM_ASSIGN_OR_RETURN(std::vector<Greeting> greetings,
                            Gather({{"bytes", bytes}}, transport, streams));
  std::vector<std::string> all;
  for (Greeting& greeting : greetings) {
    if (greeting.size() != 1 || greeting[0][0] != "bytes")
      return absl::DataLossError("a peer did not call Gather() too");
    all.push_back(std::move(greeting[0][1]));
  }
  return all;
}

}  // namespace pipeloom::internal

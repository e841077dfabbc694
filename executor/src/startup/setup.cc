#include "executor/src/startup/setup.h"

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "executor/src/transports/local/solo.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

template <typename... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format,
                     const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

Tensors WeightsOf(const Stage& stage) {
  Tensors weights = stage.parameters;
  for (const auto& entry : stage.tied) weights.push_back(entry.second);
  return weights;
}

c10::Device GuessDevice(const std::vector<Stage>& stages,
                        const ExecutorOptions& options) {
  if (options.data_parallel != nullptr) return options.data_parallel->device();
  if (options.device && !options.device->is_cpu()) return *options.device;
  for (const Stage& stage : stages) {
    for (const at::Tensor& weight : WeightsOf(stage)) {
      if (weight.defined() && !weight.is_cpu() && !weight.is_meta())
        return weight.device();
    }
  }
  return at::kCPU;
}

absl::Status CheckTransports(const Schedule& schedule,
                             const ExecutorOptions& options) {
  const Transport& pipeline = *options.transport;
  if (pipeline.size() != schedule.num_ranks()) {
    return Invalid("the schedule is for %d ranks, and the %s transport has %d",
                   schedule.num_ranks(), pipeline.name(), pipeline.size());
  }
  for (const std::shared_ptr<Transport>& transport : TransportsOf(options)) {
    if (transport == nullptr)
      return Invalid("a shard group or a stage group has no transport");
    // A stage's own collectives may go through the host, as Gloo's do.
    const bool through_host =
        transport->device().is_cpu() &&
        std::ranges::count(options.stage_groups, transport,
                           &StageGroup::transport) > 0;
    if (transport->device() != pipeline.device() && !through_host) {
      return Invalid("the pipeline's transport is on %s, and another is on %s",
                     pipeline.device().str(), transport->device().str());
    }
    if (transport->stream().has_value() == transport->device().is_cpu()) {
      return Invalid(
          "the %s transport must have a stream on an accelerator, and none on "
          "the CPU",
          transport->name());
    }
  }
  const auto transports = TransportsOf(options);
  if (pipeline.size() > 1 &&
      std::ranges::count(transports, options.transport) > 1) {
    return Invalid(
        "the pipeline's transport cannot also serve as its data-parallel or "
        "shard group");
  }
  if (options.streams == StreamMode::kLink && pipeline.size() > 1 &&
      pipeline.stream() && !pipeline.features().links) {
    return Invalid("the %s transport cannot open a queue for each link",
                   pipeline.name());
  }
  return absl::OkStatus();
}

absl::Status CheckStage(const Stage& stage, const StageGraph& graph,
                        c10::Device device) {
  if (!stage.forward)
    return Invalid("stage %d has no forward function", stage.index);
  PIPELOOM_RETURN_IF_ERROR(CheckWeights(stage, device));
  const std::vector<int>& consumers = graph.consumers(stage.index);
  for (const auto& [consumer, outputs] : stage.routes) {
    if (std::ranges::count(consumers, consumer) == 0) {
      return Invalid(
          "stage %d has a route to stage %d, which it does not feed; add the "
          "edge to the schedule's skips",
          stage.index, consumer);
    }
    if (std::ranges::any_of(outputs, [](int output) { return output < 0; })) {
      return Invalid("stage %d's route to stage %d names a negative output",
                     stage.index, consumer);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckTiedNames(const std::vector<Stage>& stages) {
  std::map<const void*, std::string> names;
  for (const Stage& stage : stages) {
    for (const auto& [name, weight] : stage.tied) {
      const std::string& first =
          names.emplace(weight.unsafeGetTensorImpl(), name).first->second;
      if (first != name)
        return Invalid("stage %d ties one weight as both \"%s\" and \"%s\"",
                       stage.index, first, name);
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<std::shared_ptr<Transport>> TransportsOf(
    const ExecutorOptions& options) {
  std::vector<std::shared_ptr<Transport>> transports = {options.transport};
  if (options.data_parallel != nullptr)
    transports.push_back(options.data_parallel);
  for (const ShardGroup& group : options.shard_groups)
    transports.push_back(group.transport);
  for (const StageGroup& group : options.stage_groups)
    transports.push_back(group.transport);
  return transports;
}

absl::Status CheckWeights(const Stage& stage, c10::Device device) {
  const Tensors weights = WeightsOf(stage);
  for (int position = 0; position < weights.size(); ++position) {
    const at::Tensor& weight = weights[position];
    if (!weight.defined() || !weight.is_leaf()) {
      return Invalid(
          "stage %d's weight %d is undefined or computed from another, so it "
          "cannot hold a gradient",
          stage.index, position);
    }
    // Weights may rest on the CPU between uses.
    if (!weight.is_cpu() && weight.device() != device) {
      return Invalid(
          "stage %d's weight %d is on %s, and the transport is on %s",
          stage.index, position, weight.device().str(), device.str());
    }
  }
  return absl::OkStatus();
}

std::vector<Transport*> GridOf(std::vector<Transport*> groups) {
  std::ranges::stable_sort(groups, std::greater(), &Transport::size);
  std::set<int> seen;
  std::vector<Transport*> grid;
  for (Transport* group : groups) {
    const std::vector<int> members = group->world_ranks();
    const auto is_seen = [&](int member) { return seen.contains(member); };
    if (group->size() == 1 || std::ranges::count_if(members, is_seen) > 1)
      continue;
    seen.insert(members.begin(), members.end());
    grid.push_back(group);
  }
  return grid;
}

std::vector<Transport*> ReplicaGridOf(const ExecutorOptions& options) {
  std::vector<Transport*> groups;
  if (options.data_parallel) groups.push_back(options.data_parallel.get());
  for (const StageGroup& group : options.stage_groups) {
    if (group.replicas || group.only_reduces)
      groups.push_back(group.transport.get());
  }
  return GridOf(std::move(groups));
}

bool SharesOverReplicas(const ExecutorOptions& options) {
  return options.share_loss &&
         (options.data_parallel != nullptr || options.share_over_wrappers);
}

std::vector<CoupledGroup> CoupledGroupsOf(const ExecutorOptions& options) {
  std::vector<CoupledGroup> groups;
  if (options.data_parallel != nullptr)
    groups.push_back({*options.data_parallel, "the data-parallel group"});
  for (int index = 0; index < options.shard_groups.size(); ++index) {
    groups.push_back({*options.shard_groups[index].transport,
                      absl::StrCat("shard group ", index)});
  }
  for (const StageGroup& group : options.stage_groups) {
    groups.push_back({*group.transport, "a stage's own group",
                      /*same_plan=*/!group.only_reduces});
  }
  return groups;
}

absl::Status CompleteSetup(const Schedule& schedule, std::vector<Stage>& stages,
                           ExecutorOptions& options) {
  for (Stage& stage : stages) ListModuleState(stage);
  if (options.transport == nullptr) {
    if (schedule.num_ranks() > 1) {
      return Invalid(
          "the schedule is for %d ranks, and no transport was given; "
          "RunLocalRanks makes in-process ones",
          schedule.num_ranks());
    }
    options.transport =
        std::make_shared<SoloTransport>(GuessDevice(stages, options));
  }
  PIPELOOM_RETURN_IF_ERROR(CheckTransports(schedule, options));
  if (options.timeout.count() <= 0)
    return Invalid("the timeout must be positive");
  if (options.count && options.reduction == Reduction::kAuto)
    options.reduction = Reduction::kTokenMean;
  if (options.count && options.reduction != Reduction::kTokenMean)
    return Invalid("count is only for the reduction token_mean");
  if (options.share_over_wrappers && !options.share_loss)
    return Invalid("share_over_wrappers needs share_loss");
  if (!options.measure_costs && options.costs != Costs{})
    options.measure_costs = false;

  const int rank = options.transport->rank();
  std::ranges::sort(stages, {}, &Stage::index);
  std::vector<int> given(stages.size());
  std::ranges::transform(stages, given.begin(), &Stage::index);
  if (const std::vector<int> wanted = StagesOfRank(schedule.placement, rank);
      given != wanted) {
    return Invalid(
        "the schedule places stages [%s] on rank %d, which was given stages "
        "[%s]",
        absl::StrJoin(wanted, ", "), rank, absl::StrJoin(given, ", "));
  }
  const StageGraph graph(schedule);
  for (const Stage& stage : stages)
    PIPELOOM_RETURN_IF_ERROR(
        CheckStage(stage, graph, options.transport->device()));
  if (schedule.placement.back() == rank && !options.loss &&
      HasBackward(schedule)) {
    return Invalid("rank %d has the last stage, and was given no loss function",
                   rank);
  }
  return CheckTiedNames(stages);
}

}  // namespace pipeloom::internal

#include "pipeline/src/measure.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/executor/options.h"
#include "pipeloom/ir/layers_io.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// Smaller messages would show little but the latency.
constexpr double kLeastTimedBytes = 1 << 20;
constexpr double kMostTimedBytes = 40 << 20;

template <typename Change>
void Revise(LayerCosts& layers, PerStage Costs::* field, Change change) {
  std::vector<double> values(layers.num_layers);
  for (int index = 0; index < layers.num_layers; ++index)
    values[index] = change(index, (layers.costs.*field)[index]);
  layers.costs.*field = std::move(values);
}

// The median of the ranks' times, and the most memory that any has seen.
absl::StatusOr<LayerCosts> Pool(const std::vector<std::string>& profiles) {
  std::vector<LayerCosts> all;
  for (const std::string& each : profiles) {
    PIPELOOM_ASSIGN_OR_RETURN(all.emplace_back(), ParseLayerCosts(each));
  }
  LayerCosts pooled = all[0];
  for (const CostField& field : kCostFields) {
    if (field.measure == Measure::kChange) continue;
    Revise(pooled, field.member, [&](int index, double) {
      std::vector<double> values;
      values.reserve(all.size());
      for (const LayerCosts& each : all)
        values.push_back((each.costs.*field.member)[index]);
      std::ranges::sort(values);
      const size_t size = values.size();
      return field.measure == Measure::kTime
                 ? (values[(size - 1) / 2] + values[size / 2]) / 2
                 : values.back();
    });
  }
  return pooled;
}

// By layer and name.
using TiedBytes = std::vector<std::map<std::string, double>>;

// After the last backward, a rank takes in each other holder's gradient.
void ChargeTies(const TiedBytes& tied, int ranks, LayerCosts& layers) {
  std::map<std::string, int> holders;
  for (const auto& layer : tied) {
    for (const auto& entry : layer) ++holders[entry.first];
  }
  Revise(layers, &Costs::transient_optimizer, [&](int index, double own) {
    double others = 0;
    for (const auto& [name, bytes] : tied[index])
      others += bytes * (std::min(holders[name], ranks) - 1);
    return std::max(own, others);
  });
}

// A sharded stage is gathered for the whole step, beside its shard, and its
// gradients are copied to be reduced. So are any that are summed on the host.
void ChargeReplicas(const LayerChain& model, int replicas, bool on_host,
                    LayerCosts& layers) {
  const auto scale = [&](PerStage Costs::* field, double sharded,
                         double whole) {
    Revise(layers, field, [&](int index, double value) {
      const bool is_sharded = !model.sharded.empty() && model.sharded[index];
      return std::ceil(value * (is_sharded ? sharded : whole));
    });
  };
  const double shard = 1.0 / replicas;
  const bool has_buckets = !model.sharded.empty();
  scale(&Costs::weights, 1 + shard, 1);
  scale(&Costs::gradients, (on_host ? 2 : 1) + shard,
        1 + (on_host ? 1 : 0) + (has_buckets ? 1 : 0));
  scale(&Costs::optimizer_state, shard, 1);
  scale(&Costs::transient_optimizer_summed, shard, 1);
}

// Every peak lies in some pass.
void ChargeEveryRank(double bytes, LayerCosts& layers) {
  for (const auto field : {&Costs::transient_forward, &Costs::transient_input,
                           &Costs::transient_weight, &Costs::transient_backward,
                           &Costs::transient_optimizer}) {
    Revise(layers, field, [&](int, double value) { return value + bytes; });
  }
}

absl::Status MeasureLinks(const TiedBytes& tied, Company& company,
                          Costs& costs) {
  const double bytes =
      std::max(kLeastTimedBytes, std::ranges::max(costs.boundary.values()));
  PIPELOOM_ASSIGN_OR_RETURN(costs.comm, company.TimeMessage(1));
  PIPELOOM_ASSIGN_OR_RETURN(const double large,
                            company.TimeMessage(static_cast<int64_t>(bytes)));
  if (large > costs.comm) costs.bandwidth = bytes / (large - costs.comm);
  double shared = 0;
  for (const auto& entry : tied[0]) shared += entry.second;
  if (shared == 0) return absl::OkStatus();
  const double timed = std::min(shared, kMostTimedBytes);
  PIPELOOM_ASSIGN_OR_RETURN(const double one_way,
                            company.TimeMessage(static_cast<int64_t>(timed)));
  costs.tied_exchange = 2 * one_way * shared / timed;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<LayerCosts> MeasureModel(const LayerChain& model,
                                        LayerProfileOptions options,
                                        Company& company) {
  options.repeats = 3;
  options.most_optimized = 1 << 20;
  options.shares_tied = true;
  const int count = static_cast<int>(model.names.size());
  TiedBytes tied(count);
  std::vector<double> bucketed(count);
  int latest = 0;
  const absl::StatusOr<LayerCosts> own = ProfileLayers(
      count,
      [&](int index) {
        Stage layer = model.make(latest = index);
        for (const auto& [name, weight] : layer.tied) {
          if (weight.requires_grad())
            tied[index][name] = static_cast<double>(weight.nbytes());
        }
        for (const at::Tensor& weight : layer.parameters) {
          if (weight.requires_grad() && weight.numel() < kUnbucketedElements)
            bucketed[index] += static_cast<double>(weight.nbytes());
        }
        return layer;
      },
      model.microbatch, model.loss, options);
  PIPELOOM_ASSIGN_OR_RETURN(
      const std::vector<std::string> profiles,
      own.ok() ? company.Gather(SerializeLayerCosts(*own))
               : company.Gather(absl::Status(
                     own.status().code(),
                     "while measuring " + model.names[latest] + ": " +
                         std::string(own.status().message()))));
  PIPELOOM_ASSIGN_OR_RETURN(LayerCosts layers, Pool(profiles));
  ChargeTies(tied, company.num_ranks(), layers);
  if (company.num_replicas() > 1) {
    ChargeReplicas(model, company.num_replicas(), options.device.is_cpu(),
                   layers);
    Revise(layers, &Costs::gradients, [&](int index, double value) {
      return value + (model.sharded.empty() ? bucketed[index] : 0);
    });
  }
  ChargeEveryRank(model.other_bytes, layers);
  PIPELOOM_RETURN_IF_ERROR(MeasureLinks(tied, company, layers.costs));
  return layers;
}

absl::Status MeasureHostLink(c10::Device device, Company& company,
                             LayerCosts& layers) {
  constexpr int kTrips = 4;
  const double bytes =
      std::clamp(std::ranges::max(layers.costs.memory_forward.values()),
                 kLeastTimedBytes, kMostTimedBytes);
  at::Tensor here, there;
  PIPELOOM_RETURN_IF_ERROR(company.Agree(Catching([&] {
    here = at::empty({static_cast<int64_t>(bytes)},
                     at::dtype(at::kByte).device(device));
    there = at::empty(here.sizes(),
                      at::dtype(at::kByte).pinned_memory(!device.is_cpu()));
    there.copy_(here);
    return absl::OkStatus();
  })));
  PIPELOOM_ASSIGN_OR_RETURN(
      const std::vector<std::string> times,
      company.Gather(Catching([&]() -> absl::StatusOr<std::string> {
        const auto start = std::chrono::steady_clock::now();
        for (int trip = 0; trip < kTrips; ++trip)
          there.copy_(here.copy_(there));
        return absl::StrCat((std::chrono::steady_clock::now() - start) /
                            std::chrono::nanoseconds(1));
      })));
  double slowest = 0;
  for (const std::string& each : times)
    slowest = std::max(slowest, std::stod(each));
  Revise(layers, &Costs::offload, [&](int index, double) {
    return layers.costs.memory_forward[index] / bytes * slowest /
           (2e6 * kTrips);
  });
  return absl::OkStatus();
}

}  // namespace pipeloom::internal

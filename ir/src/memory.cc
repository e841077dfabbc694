#include "pipeloom/ir/memory.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom {

std::vector<MemoryParts> MemoryAtRest(const Costs& costs,
                                      const std::vector<int>& placement,
                                      const StageGraph& graph,
                                      const std::vector<int>& buffers,
                                      bool trains) {
  std::vector<MemoryParts> ranks(buffers.size());
  std::vector<double> largest(buffers.size());
  for (int stage = 0; stage < placement.size(); ++stage) {
    const int rank = placement[stage];
    MemoryParts& parts = ranks[rank];
    const double all = costs.weights[stage] + costs.gradients[stage] +
                       costs.optimizer_state[stage];
    const double own = rank == placement[0] && all > 0
                           ? std::max(0.0, 1 - costs.tied_copy[stage] / all)
                           : 1;
    parts.weights += own * costs.weights[stage];
    for (const int consumer : graph.consumers(stage)) {
      if (placement[consumer] == rank) continue;
      for (const int end : {rank, placement[consumer]}) {
        ranks[end].buffers =
            std::max(ranks[end].buffers, buffers[end] * costs.boundary[stage]);
      }
    }
    if (!trains) continue;
    parts.gradients += own * costs.gradients[stage];
    parts.optimizer += own * costs.optimizer_state[stage];
    parts.transient += own * costs.transient_optimizer_summed[stage];
    largest[rank] = std::max(largest[rank], costs.transient_optimizer[stage]);
  }
  for (int rank = 0; rank < ranks.size(); ++rank)
    ranks[rank].transient += largest[rank];
  return ranks;
}

double ApplyMemory(const Action& action, const Costs& costs, double& level) {
  double peak = level;
  ForEachPart(action, [&](const Action& part) {
    const int stage = part.stage;
    const auto pass = [&](const PerStage& change, const PerStage& transient) {
      const double before = std::exchange(level, level + change[stage]);
      peak = std::max(peak, std::max(before, level) + transient[stage]);
    };
    const bool both = part.kind == ActionKind::kBackward;
    if (both && costs.transient_backward[stage] > 0) {
      peak = std::max(peak, level + costs.transient_backward[stage]);
      level += costs.memory_input[stage];
      level += costs.memory_weight[stage];
      return;
    }
    if (part.kind == ActionKind::kForward)
      pass(costs.memory_forward, costs.transient_forward);
    if (both || part.kind == ActionKind::kBackwardInput)
      pass(costs.memory_input, costs.transient_input);
    if (both || part.kind == ActionKind::kBackwardWeight)
      pass(costs.memory_weight, costs.transient_weight);
  });
  return peak;
}

std::string MemoryText(double memory, bool has_units) {
  if (!has_units) return Number(memory);
  const double size = std::abs(memory);
  if (size < 1e4) return absl::StrFormat("%.0f B", memory);
  return size < 1e9 ? absl::StrFormat("%.2f MB", memory / 1e6)
                    : absl::StrFormat("%.2f GB", memory / 1e9);
}

std::string Describe(const MemoryParts& parts, bool has_units) {
  std::vector<MemoryPart> held(std::begin(kMemoryParts),
                               std::end(kMemoryParts));
  const auto size = [&](const MemoryPart& part) { return parts.*part.member; };
  std::erase_if(held, [&](const MemoryPart& part) {
    return size(part) <= 1e-9 * parts.total();
  });
  std::ranges::stable_sort(held, std::greater(), size);
  return absl::StrJoin(
      held, ", ", [&](std::string* out, const MemoryPart& part) {
        absl::StrAppend(out, part.name, " ", MemoryText(size(part), has_units));
      });
}

absl::StatusOr<MemoryLimit> ParseMemoryLimit(std::string_view text) {
  constexpr std::pair<const char*, double> kUnitSizes[] = {
      {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40}, {"MB", 1e6},
      {"GB", 1e9},     {"TB", 1e12},    {"B", 1},        {"", 1}};
  const absl::string_view whole =
      absl::StripAsciiWhitespace({text.data(), text.size()});
  for (const auto& [name, bytes] : kUnitSizes) {
    const absl::string_view unit = name;
    double value = 0;
    if (absl::EndsWithIgnoreCase(whole, unit) &&
        absl::SimpleAtod(whole.substr(0, whole.size() - unit.size()), &value)) {
      return MemoryLimit{value * bytes, !unit.empty()};
    }
  }
  return absl::InvalidArgumentError(
      Quoted(text) +
      " is not a number, nor one with MB, GB, MiB or GiB, such as 80GB");
}

absl::Status CheckUnits(const MemoryLimit& limit, const Costs& costs) {
  if (limit.has_unit == costs.has_units) return absl::OkStatus();
  if (costs.has_units) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the memory limit %g has no unit, and the costs are in bytes; add MB, "
        "GB, MiB or GiB, as in 80GB",
        limit.value));
  }
  return absl::InvalidArgumentError(
      "the memory limit has a unit, and the costs have none; give a plain "
      "number in their own unit, or a file with units, as `pipeloom estimate` "
      "writes");
}

}  // namespace pipeloom

#include "executor/src/run/cost_meter.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "executor/src/observers/cost_survey.h"
#include "executor/src/startup/all_gather.h"
#include "executor/src/startup/setup.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// One round spreads a time over a grid of groups that all ranks have. A group
// that only some stages have, as of experts, can take another.
constexpr int kPoolingRounds = 3;

absl::Status TakeLongest(std::vector<double>& times, Transport& transport,
                         Streams& streams) {
  const size_t bytes = times.size() * sizeof(double);
  PIPELOOM_ASSIGN_OR_RETURN(
      const std::vector<std::string> all,
      AllGather({reinterpret_cast<const char*>(times.data()), bytes}, transport,
                streams));
  std::vector<double> theirs(times.size());
  for (const std::string& each : all) {
    std::memcpy(theirs.data(), each.data(), std::min(bytes, each.size()));
    std::ranges::transform(times, theirs, times.begin(), std::ranges::max);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Costs> CostMeter::Pool(int num_stages,
                                      const ExecutorOptions& options,
                                      Streams& streams) const {
  Transport& pipeline = *options.transport;
  PIPELOOM_ASSIGN_OR_RETURN(const Trace trace, log_.Collect(pipeline));
  PIPELOOM_ASSIGN_OR_RETURN(const std::vector<std::string> surveys,
                            AllGather(Survey(trace), pipeline, streams));
  PIPELOOM_ASSIGN_OR_RETURN(Costs costs,
                            CostsFrom(surveys, num_stages, streams.on_host()));
  PerStage* const lists[] = {&costs.forward, &costs.backward_input,
                             &costs.backward_weight, &costs.offload};
  std::vector<double> times = {costs.comm};
  for (const PerStage* list : lists) {
    for (int stage = 0; stage < num_stages; ++stage)
      times.push_back((*list)[stage]);
  }
  for (int round = 0; round < kPoolingRounds; ++round) {
    for (const CoupledGroup& group : CoupledGroupsOf(options))
      PIPELOOM_RETURN_IF_ERROR(TakeLongest(times, group.transport, streams));
    PIPELOOM_RETURN_IF_ERROR(TakeLongest(times, pipeline, streams));
  }
  auto next = times.begin();
  costs.comm = *next++;
  for (PerStage* list : lists) {
    *list = std::vector(next, next + num_stages);
    next += num_stages;
  }
  if (costs.offload.is_zero()) costs.offload = 0.0;
  return costs;
}

}  // namespace pipeloom::internal

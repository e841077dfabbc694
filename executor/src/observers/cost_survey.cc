#include "executor/src/observers/cost_survey.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <utility>

#include "absl/status/status.h"

namespace pipeloom::internal {
namespace {

constexpr double kMicrosecondsPerUnit = 1e3;
// The messages of this many microbatches are enough to tell their delay.
constexpr int kSampledMicrobatches = 32;

// One end of a message, or the typical length of a stage's actions of one kind.
struct Sample {
  Action action;
  int64_t step = 0;
  // In microseconds. Hosts' clocks are compared only by differences of
  // `origin`, which a double could not hold exactly.
  int64_t origin = 0;
  double start = 0;
  double length = 0;
};

// With `quarters` at 2, the median.
std::optional<double> Quartile(std::vector<double> values,
                               size_t quarters = 2) {
  if (values.empty()) return std::nullopt;
  std::ranges::sort(values);
  const size_t place = (values.size() - 1) * quarters;
  return (values[place / 4] + values[(place + 3) / 4]) / 2;
}

struct MessageEnds {
  std::optional<Sample> send;
  std::optional<Sample> receive;
  int upwards = 0;
};

using SampledMessages = std::map<std::pair<int64_t, Message>, MessageEnds>;

double MessageDelay(const SampledMessages& messages, bool on_host) {
  // Towards higher ranks and towards lower ones: in their mean, a difference
  // between two hosts' clocks cancels.
  std::array<std::vector<double>, 2> delays;
  for (const auto& [key, ends] : messages) {
    const auto& [send, receive, upwards] = ends;
    if (!send || !receive) continue;
    const double lateness =
        static_cast<double>(receive->origin - send->origin) + receive->start -
        send->start;
    if (!on_host) {
      // The end that started later did not have to wait for the other.
      delays[upwards].push_back(std::min(send->length, receive->length));
    } else if (lateness <= 0) {
      delays[upwards].push_back(lateness + receive->length);
    }
  }
  // On streams both ends may have waited, for other messages of their groups.
  const size_t quarters = on_host ? 2 : 1;
  const std::optional<double> down = Quartile(delays[0], quarters);
  const std::optional<double> up = Quartile(delays[1], quarters);
  const double delay =
      down && up ? (*down + *up) / 2 : down.value_or(up.value_or(0));
  return std::max(delay, 0.0) / kMicrosecondsPerUnit;
}

}  // namespace

std::string Survey(const Trace& trace) {
  std::vector<Sample> samples;
  // By stage and kind, and then by step: the total time, and the count.
  std::map<std::pair<int, ActionKind>,
           std::map<int64_t, std::pair<double, int>>>
      totals;
  for (const TraceSpan& span : trace.spans) {
    if (!span.action) continue;
    const Action& action = *span.action;
    const double length = std::max(span.end - span.start, 0.0);
    if (IsCompute(action.kind) || IsCopy(action.kind)) {
      auto& [sum, count] = totals[{action.stage, action.kind}][span.step];
      sum += length;
      ++count;
    } else if (IsMessage(action.kind) &&
               action.microbatch < kSampledMicrobatches) {
      samples.push_back({action, span.step, trace.origin, span.start, length});
    }
  }
  // A step takes the sum of its actions, so within one it is the mean that
  // counts. The median over steps drops those that something disturbed.
  for (const auto& [key, steps] : totals) {
    std::vector<double> means;
    means.reserve(steps.size());
    for (const auto& [step, all] : steps)
      means.push_back(all.first / all.second);
    samples.push_back({.action = Action::Compute(key.second, key.first, 0),
                       .length = *Quartile(std::move(means))});
  }
  return {reinterpret_cast<const char*>(samples.data()),
          samples.size() * sizeof(Sample)};
}

absl::StatusOr<Costs> CostsFrom(const std::vector<std::string>& surveys,
                                int num_stages, bool on_host) {
  std::map<std::pair<int, ActionKind>, double> times;
  SampledMessages messages;
  for (const std::string& survey : surveys) {
    for (size_t at = 0; at + sizeof(Sample) <= survey.size();
         at += sizeof(Sample)) {
      Sample sample;
      std::memcpy(&sample, survey.data() + at, sizeof(Sample));
      const Action& action = sample.action;
      if (!IsMessage(action.kind)) {
        times[{action.stage, action.kind}] =
            sample.length / kMicrosecondsPerUnit;
        continue;
      }
      MessageEnds& ends = messages[{sample.step, action.message()}];
      (IsSend(action.kind) ? ends.send : ends.receive) = sample;
      // The higher rank's end comes second.
      ends.upwards = IsRecv(action.kind) ? 1 : 0;
    }
  }
  std::vector<double> forward;
  std::vector<double> input;
  std::vector<double> weight;
  PerStage copy = 0.0;
  for (int stage = 0; stage < num_stages; ++stage) {
    const auto time = [&](ActionKind kind, double otherwise) {
      const auto found = times.find({stage, kind});
      return found == times.end() ? otherwise : found->second;
    };
    if (!times.contains({stage, ActionKind::kForward})) {
      return absl::FailedPreconditionError(
          "the profiler has measured no training step; run more steps than it "
          "skips");
    }
    const double whole = time(ActionKind::kBackward, 0);
    const double input_share = stage == 0 ? 0 : whole / 2;
    forward.push_back(time(ActionKind::kForward, 0));
    input.push_back(time(ActionKind::kBackwardInput, input_share));
    weight.push_back(time(ActionKind::kBackwardWeight, whole - input_share));
    copy.Append((time(ActionKind::kOffload, 0) + time(ActionKind::kReload, 0)) /
                2);
  }
  return Costs{.forward = std::move(forward),
               .backward_input = std::move(input),
               .backward_weight = std::move(weight),
               .comm = MessageDelay(messages, on_host),
               .offload = copy.is_zero() ? 0.0 : copy};
}

}  // namespace pipeloom::internal

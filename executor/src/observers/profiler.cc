#include "pipeloom/executor/observers/profiler.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "executor/src/observers/span_log.h"
#include "pipeloom/ir/costs_io.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {
namespace {

constexpr double kMicrosecondsPerUnit = 1e3;

std::optional<double> Median(std::vector<double> values) {
  if (values.empty()) return std::nullopt;
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// The times of one kind of action on one stage.
class Samples {
 public:
  void Add(const TraceSpan& span) {
    auto& [sum, count] = by_step_[span.step];
    sum += (span.end - span.start) / kMicrosecondsPerUnit;
    ++count;
  }
  // A step takes the sum of its actions, so within one it is the mean that
  // counts. The median over steps drops those that something disturbed.
  std::optional<double> Typical() const {
    std::vector<double> means;
    means.reserve(by_step_.size());
    for (const auto& [step, all] : by_step_) {
      means.push_back(all.first / all.second);
    }
    return Median(std::move(means));
  }

 private:
  std::map<int64_t, std::pair<double, int>> by_step_;
};

double MessageDelay(const Trace& trace, bool on_host) {
  struct Ends {
    const TraceSpan* send = nullptr;
    const TraceSpan* receive = nullptr;
  };
  std::map<std::pair<int64_t, Message>, Ends> messages;
  for (const TraceSpan& span : trace.spans) {
    if (!span.action || !IsMessage(span.action->kind)) continue;
    Ends& ends = messages[{span.step, span.action->message()}];
    (IsSend(span.action->kind) ? ends.send : ends.receive) = &span;
  }
  // Towards higher ranks and towards lower ones: in their mean, a difference
  // between two hosts' clocks cancels.
  std::array<std::vector<double>, 2> delays;
  for (const auto& [key, ends] : messages) {
    const auto [send, receive] = ends;
    if (send == nullptr || receive == nullptr) continue;
    std::vector<double>& list = delays[send->rank < receive->rank];
    if (!on_host) {
      // The end that started later did not have to wait for the other.
      list.push_back(
          std::min(send->end - send->start, receive->end - receive->start));
    } else if (receive->start <= send->start) {
      list.push_back(receive->end - send->start);
    }
  }
  const std::optional<double> down = Median(delays[0]);
  const std::optional<double> up = Median(delays[1]);
  const double delay =
      down && up ? (*down + *up) / 2 : down.value_or(up.value_or(0));
  return std::max(delay, 0.0) / kMicrosecondsPerUnit;
}

}  // namespace

Profiler::Profiler(Executor& executor, const ProfilerOptions& options)
    : executor_(executor),
      log_(std::make_unique<internal::SpanLog>(
          executor,
          internal::SpanLog::Options{options.skip_steps, options.max_steps})) {}

Profiler::~Profiler() = default;

absl::StatusOr<Costs> Profiler::Gather() {
  PIPELOOM_ASSIGN_OR_RETURN(const Trace trace, log_->Gather());
  std::map<std::pair<int, ActionKind>, Samples> samples;
  for (const TraceSpan& span : trace.spans) {
    if (!span.action || !IsCompute(span.action->kind)) continue;
    samples[{span.action->stage, span.action->kind}].Add(span);
  }
  std::vector<double> forward;
  std::vector<double> input;
  std::vector<double> weight;
  for (int stage = 0; stage < executor_.plan().num_stages(); ++stage) {
    const auto time = [&](ActionKind kind) {
      return samples[{stage, kind}].Typical();
    };
    if (!time(ActionKind::kForward)) {
      return absl::FailedPreconditionError(
          "the profiler has measured no training step; run more steps than it "
          "skips");
    }
    const double whole = time(ActionKind::kBackward).value_or(0);
    const double input_share = stage == 0 ? 0 : whole / 2;
    forward.push_back(*time(ActionKind::kForward));
    input.push_back(time(ActionKind::kBackwardInput).value_or(input_share));
    weight.push_back(
        time(ActionKind::kBackwardWeight).value_or(whole - input_share));
  }
  return Costs{.forward = std::move(forward),
               .backward_input = std::move(input),
               .backward_weight = std::move(weight),
               .comm = MessageDelay(trace, !executor_.transport().stream())};
}

absl::Status Profiler::Write(std::string_view path) {
  PIPELOOM_ASSIGN_OR_RETURN(const Costs costs, Gather());
  return log_->WriteOnce(path, SerializeCosts(costs));
}

}  // namespace pipeloom

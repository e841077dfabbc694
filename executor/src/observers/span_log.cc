#include "executor/src/observers/span_log.h"

#include <c10/core/DeviceGuard.h>

#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

c10::Event TimedEvent(const c10::Stream& stream) {
  c10::Event event(stream.device_type(), c10::EventFlag::BACKEND_DEFAULT);
  event.record(stream);
  return event;
}

std::string Shapes(absl::Span<const at::Tensor> tensors) {
  return absl::StrJoin(tensors, ", ", [](std::string* out, const auto& tensor) {
    if (!tensor.defined()) return absl::StrAppend(out, "undefined");
    absl::StrAppend(
        out, c10::toString(tensor.scalar_type()), "[",
        tensor.is_nested() ? "nested" : absl::StrJoin(tensor.sizes(), ", "),
        "]");
  });
}

// Returns nothing for an event that gets no span.
std::optional<TraceSpan> SpanOf(const HookEvent& event, bool details) {
  const bool on_host = !event.stream.has_value();
  const bool receives =
      event.collective == nullptr && IsRecv(event.action.kind);
  TraceSpan span = {.track = StreamId::kComm, .step = event.step};
  if (event.kind == HookKind::kCompute) {
    span.track = StreamId::kCompute;
  } else if (event.kind == HookKind::kCopy) {
    span.track = StreamId::kCopy;
  } else if (event.kind == HookKind::kMessage) {
    if (on_host && receives) return std::nullopt;
  } else if (event.kind == HookKind::kCollective) {
    span.label = "all-reduce of " + ToString(*event.collective);
  } else if (event.kind == HookKind::kStep || !on_host) {
    return std::nullopt;
  } else if (event.collective != nullptr) {
    span.label = "wait for the all-reduce of " + ToString(*event.collective);
  } else if (!receives || event.tensors.empty()) {
    span.label = absl::StrCat("wait for ", receives ? "the shapes of " : "",
                              ToString(event.action));
  }
  if (span.label.empty()) {
    span.action = event.action;
    span.peer = event.peer;
  } else if (!details) {
    return std::nullopt;
  }
  if (details) span.detail = Shapes(event.tensors);
  return span;
}

}  // namespace

SpanLog::SpanLog(Executor& executor, int skip_steps, int max_steps,
                 bool details)
    : SpanLog(
          executor.hooks(),
          [first = executor.step() + skip_steps,
           max_steps](const HookEvent& event) {
            return event.training && event.step >= first &&
                   event.step - first < max_steps;
          },
          details) {}

SpanLog::SpanLog(Hooks& hooks, std::function<bool(const HookEvent&)> wanted,
                 bool details)
    : wanted_(std::move(wanted)),
      details_(details),
      origin_(std::chrono::system_clock::now()),
      steady_origin_(std::chrono::steady_clock::now()) {
  pre_ = hooks.AddPre([this](const HookEvent& event) {
    Enter(event);
    return absl::OkStatus();
  });
  post_ = hooks.AddPost([this](const HookEvent& event) {
    Leave(event);
    return absl::OkStatus();
  });
}

SpanLog::~SpanLog() {
  pre_.Remove();
  post_.Remove();
}

double SpanLog::Now() const {
  return std::chrono::duration<double, std::micro>(
             std::chrono::steady_clock::now() - steady_origin_)
      .count();
}

void SpanLog::Enter(const HookEvent& event) {
  if (!wanted_(event)) return;
  std::optional<TraceSpan> span = SpanOf(event, details_);
  if (!span) return;
  Timed& timed = spans_.emplace_back(Timed{*std::move(span)});
  open_.emplace_back(event.id, &timed);
  if (event.stream) timed.start = TimedEvent(*event.stream);
  timed.span.start = Now();
}

void SpanLog::Leave(const HookEvent& event) {
  if (open_.empty() || open_.back().first != event.id) return;
  Timed& timed = *open_.back().second;
  open_.pop_back();
  timed.span.end = Now();
  if (event.stream) timed.end = TimedEvent(*event.stream);
  timed.closed = true;
}

absl::StatusOr<Trace> SpanLog::Collect(const Transport& transport) const {
  return Catching([&]() -> absl::StatusOr<Trace> {
    // An event on an idle stream ties the device's clock to the host's.
    std::optional<c10::Event> anchor;
    if (const auto stream = transport.stream()) {
      const c10::DeviceGuard device(stream->device());
      anchor = TimedEvent(*stream);
      anchor->synchronize();
    }
    const double now = Now();
    Trace trace = {.origin = std::chrono::floor<std::chrono::microseconds>(
                                 origin_.time_since_epoch())
                                 .count()};
    // CUDA gives elapsed milliseconds as a float, which after hours of training
    // cannot tell two spans apart. So only the first is measured that far.
    const c10::Event* first = nullptr;
    double first_start = 0;
    for (const Timed& timed : spans_) {
      if (!timed.closed) continue;
      TraceSpan& span = trace.spans.emplace_back(timed.span);
      span.rank = transport.rank();
      if (!anchor) continue;
      if (first == nullptr) {
        first = &*timed.start;
        first_start = now - 1e3 * first->elapsedTime(*anchor);
      }
      span.start = first_start + 1e3 * first->elapsedTime(*timed.start);
      span.end = span.start + 1e3 * timed.start->elapsedTime(*timed.end);
    }
    return trace;
  });
}

absl::StatusOr<Trace> CollectOrAbort(const SpanLog& log, Executor& executor) {
  if (executor.transport().stream())
    PIPELOOM_RETURN_IF_ERROR(executor.Synchronize());
  absl::StatusOr<Trace> trace = log.Collect(executor.transport());
  if (trace.ok()) {
    trace->name = executor.plan().name;
  } else {
    executor.Abort(trace.status());
  }
  return trace;
}

absl::Status WriteOnce(const Executor& executor, std::string_view path,
                       std::string_view bytes) {
  const bool writes =
      executor.transport().rank() == 0 && executor.replica() == 0;
  return writes ? WriteFile(path, bytes) : absl::OkStatus();
}

}  // namespace pipeloom::internal

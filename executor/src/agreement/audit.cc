#include "executor/src/agreement/audit.h"

#include <ATen/ATen.h>

#include <cmath>
#include <utility>

#include "executor/src/run/pinned.h"
#include "executor/src/run/watchdog.h"
#include "pipeloom/ir/status_macros.h"
#include "support/strings.h"

namespace pipeloom::internal {

at::Tensor SampleOf(const at::Tensor& tensor, int64_t count) {
  const at::Tensor plain = tensor.detach();
  const at::Tensor flat =
      (plain.is_complex() ? at::real(plain) : plain).reshape(-1);
  // An odd step does not keep to one column.
  const int64_t step = ((flat.numel() + count - 1) / count) | 1;
  return flat.slice(0, 0, flat.numel(), step)
      .to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
}

bool HalvesDiffer(absl::Span<const double> values, double tolerance) {
  const size_t half = values.size() / 2;
  double difference = 0;
  double norm = 0;
  for (size_t i = 0; i < half; ++i) {
    const double a = values[i];
    const double b = values[half + i];
    // Such as the infinities of a mask.
    if (a == b && std::isinf(a)) continue;
    difference += (a - b) * (a - b);
    norm += a * b;
  }
  return difference > tolerance * tolerance * std::abs(norm);
}

absl::Status Audit::Now(const at::Tensor& values, const Judge& judge) {
  const at::Tensor here = values.cpu();
  return judge(
      {here.const_data_ptr<double>(), static_cast<size_t>(here.numel())});
}

absl::Status Audit::Require(const at::Tensor& values, Judge judge) {
  has_required_ |= !values.is_cpu() && !streams_.on_host();
  return Fetch(values, std::move(judge));
}

absl::Status Audit::Fetch(const at::Tensor& values, Judge reader) {
  if (values.is_cpu() || streams_.on_host()) return Now(values, reader);
  parts_.push_back(values);
  next_.checks.push_back({values.numel(), std::move(reader), action_});
  return absl::OkStatus();
}

bool Audit::Submit() {
  if (parts_.empty()) return false;
  const at::Tensor all = at::cat(std::exchange(parts_, {}));
  next_.values = EmptyPinned(all.numel(), at::kDouble);
  next_.values.copy_(all, /*non_blocking=*/true);
  next_.arrived.emplace(all.device().type())
      .record(streams_.stream(StreamId::kCompute).value());
  submitted_.push_back(std::exchange(next_, {}));
  return std::exchange(has_required_, false);
}

absl::Status Audit::Review(bool wait) {
  if (wait && !submitted_.empty())
    PIPELOOM_RETURN_IF_ERROR(
        streams_.Drain(streams_.stream(StreamId::kCompute)));
  for (; !submitted_.empty() && submitted_.front().arrived.value().query();
       submitted_.pop_front()) {
    const double* next = submitted_.front().values.const_data_ptr<double>();
    for (const auto& [count, judge, action] : submitted_.front().checks) {
      const absl::Status verdict = judge({next, static_cast<size_t>(count)});
      if (!verdict.ok()) {
        return action ? WithPlace(DescribePlace({.kind = StepKind::kCompute,
                                                 .action = *action}),
                                  verdict)
                      : verdict;
      }
      next += count;
    }
  }
  return absl::OkStatus();
}

}  // namespace pipeloom::internal

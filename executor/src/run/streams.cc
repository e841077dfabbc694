#include "executor/src/run/streams.h"

#include <ATen/ops/view_as_real.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {

std::vector<int> AllRanks(const Transport& transport) {
  std::vector<int> ranks(transport.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

absl::Status Await(std::unique_ptr<Pending>& pending) {
  if (pending == nullptr) return absl::OkStatus();
  // After an error it is kept, with its tensors, until the transport is
  // aborted.
  PIPELOOM_RETURN_IF_ERROR(pending->Wait());
  pending = nullptr;
  return absl::OkStatus();
}

Streams::Streams(Transport& pipeline, Watchdog& watchdog)
    : watchdog_(watchdog), device_(pipeline.device()), queues_{&pipeline} {
  if (pipeline.stream()) scratch_.emplace(device_.type());
}

void Streams::BeginCall() {
  if (on_host()) return;
  const c10::Stream current =
      c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
  Order(compute_.value_or(current), current);
  compute_ = current;
}

void Streams::AddCopyStream() {
  if (!on_host())
    copy_ = c10::impl::VirtualGuardImpl(device_.type()).getNewStream(device_);
}

void Streams::UseQueuesOf(const Plan& plan) {
  if (!links_.empty()) {
    queues_.resize(1);
    for (const auto& [queue, link] : LinksOfQueues(plan, queues_[0]->rank())) {
      queues_.resize(queue + 1);
      queues_[queue] = links_.at(link).get();
    }
  }
  // A message follows its buffer, and so the trainer's own collectives. Its
  // shapes have no buffer to follow.
  if (!plan.sends_shapes) return;
  for (const Transport* queue : queues_) {
    if (queue != nullptr) Order(compute_, queue->stream());
  }
}

Route Streams::RouteOf(int queue, int peer) const {
  Transport& transport = *queues_.at(queue);
  return {transport, queue == 0 ? peer : 1 - transport.rank()};
}

void Streams::Record(const PlanStep& step) {
  if (on_host()) return;
  while (events_.size() <= step.index) events_.emplace_back(device_.type());
  events_[step.index].record(*stream(step.stream, step.queue));
}

void Streams::Wait(const PlanStep& step) {
  if (!on_host())
    events_.at(step.index).block(*stream(step.stream, step.queue));
}

void Streams::Order(const std::optional<c10::Stream>& earlier,
                    const std::optional<c10::Stream>& later) {
  if (!earlier || !later || earlier == later) return;
  scratch_->record(*earlier);
  scratch_->block(*later);
}

absl::Status Streams::AllReduce(
    Transport& transport, const Tensors& tensors, absl::Span<const int> ranks,
    std::vector<std::unique_ptr<Pending>>& pending) {
  Tensors real;
  for (const at::Tensor& tensor : tensors) {
    if (ranks.size() > 1 && tensor.numel() > 0)
      real.push_back(tensor.is_complex() ? at::view_as_real(tensor) : tensor);
  }
  if (real.empty()) return absl::OkStatus();
  Order(stream(StreamId::kComm), transport.stream());
  if (transport.stream() && std::ssize(ranks) == transport.size()) {
    PIPELOOM_RETURN_IF_ERROR(transport.AllReduceTogether(real));
  } else {
    for (const at::Tensor& tensor : real) {
      PIPELOOM_ASSIGN_OR_RETURN(pending.emplace_back(),
                                transport.AllReduce(tensor, ranks));
    }
  }
  Order(transport.stream(), stream(StreamId::kComm));
  return absl::OkStatus();
}

absl::Status Streams::AllReduceInOrder(Transport& transport,
                                       const Tensors& tensors,
                                       absl::Span<const int> ranks) {
  Order(stream(StreamId::kCompute), stream(StreamId::kComm));
  std::vector<std::unique_ptr<Pending>> pending;
  absl::Status status = AllReduce(transport, tensors, ranks, pending);
  for (std::unique_ptr<Pending>& each : pending) {
    if (status.ok()) status = Await(each);
  }
  // The caller is about to free `tensors`.
  if (!status.ok()) return watchdog_.FailAndWait(status);
  Order(stream(StreamId::kComm), stream(StreamId::kCompute));
  return absl::OkStatus();
}

absl::Status Streams::AllReduceNow(Transport& transport,
                                   const at::Tensor& tensor,
                                   absl::Span<const int> ranks) {
  PIPELOOM_RETURN_IF_ERROR(AllReduceInOrder(transport, {tensor}, ranks));
  if (const absl::Status status = Drain(stream(StreamId::kComm)); !status.ok())
    return watchdog_.FailAndWait(status);
  watchdog_.Reach(nullptr);
  return absl::OkStatus();
}

absl::Status Streams::Drain(const std::optional<c10::Stream>& stream) {
  if (!stream) return absl::OkStatus();
  scratch_->record(*stream);
  PollUntil([&] { return watchdog_.failed() || scratch_->query(); });
  // An abort also ends a transfer, and leaves its buffer meaningless.
  return watchdog_.Check();
}

void Streams::JoinQueues() {
  for (const Transport* queue : queues_) {
    if (queue != nullptr) Order(queue->stream(), compute_);
  }
}

bool Streams::HasClock() {
  return on_host() ||
         Catching([&] {
           c10::Event event(device_.type(), c10::EventFlag::BACKEND_DEFAULT);
           event.record(*compute_);
           PIPELOOM_RETURN_IF_ERROR(Drain(compute_));
           event.elapsedTime(event);
           return absl::OkStatus();
         }).ok();
}

}  // namespace pipeloom::internal

#include "executor/src/run/streams.h"

#include <ATen/ops/view_as_real.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <memory>
#include <numeric>
#include <utility>
#include <vector>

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
    : watchdog_(watchdog),
      device_(pipeline.device()),
      streams_{std::nullopt, pipeline.stream()} {
  if (!on_host()) scratch_.emplace(device_.type());
}

void Streams::BeginCall() {
  if (on_host()) return;
  streams_[static_cast<int>(StreamId::kCompute)] =
      c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
}

void Streams::Record(StreamId id, int event) {
  if (on_host()) return;
  while (events_.size() <= event) events_.emplace_back(device_.type());
  events_[event].record(*stream(id));
}

void Streams::Wait(StreamId id, int event) {
  if (!on_host()) events_.at(event).block(*stream(id));
}

void Streams::Order(const std::optional<c10::Stream>& earlier,
                    const std::optional<c10::Stream>& later) {
  if (earlier == later) return;
  scratch_->record(*earlier);
  scratch_->block(*later);
}

absl::StatusOr<std::unique_ptr<Pending>> Streams::AllReduce(
    Transport& transport, const at::Tensor& tensor,
    absl::Span<const int> ranks) {
  if (ranks.size() == 1 || tensor.numel() == 0) return nullptr;
  Order(stream(StreamId::kComm), transport.stream());
  PIPELOOM_ASSIGN_OR_RETURN(
      std::unique_ptr<Pending> pending,
      transport.AllReduce(
          tensor.is_complex() ? at::view_as_real(tensor) : tensor, ranks));
  Order(transport.stream(), stream(StreamId::kComm));
  return pending;
}

absl::Status Streams::AllReduceNow(Transport& transport,
                                   const at::Tensor& tensor,
                                   absl::Span<const int> ranks) {
  Order(stream(StreamId::kCompute), stream(StreamId::kComm));
  absl::StatusOr<std::unique_ptr<Pending>> pending =
      AllReduce(transport, tensor, ranks);
  absl::Status status = pending.ok() ? Await(*pending) : pending.status();
  if (status.ok()) status = Drain(StreamId::kComm);
  // The caller is about to free `tensor`.
  if (!status.ok()) return watchdog_.FailAndWait(status);
  Order(stream(StreamId::kComm), stream(StreamId::kCompute));
  watchdog_.Reach(nullptr);
  return absl::OkStatus();
}

absl::Status Streams::Drain(StreamId id) {
  if (on_host()) return absl::OkStatus();
  scratch_->record(*stream(id));
  PollUntil([&] { return watchdog_.failed() || scratch_->query(); });
  // An abort also ends a transfer, and leaves its buffer meaningless.
  return watchdog_.Check();
}

}  // namespace pipeloom::internal

#include "executor/src/offload/copier.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include <string>

#include "absl/strings/str_format.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/memory.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {

absl::Status Copier::FindRoom(int stage, Parcel& parcel) {
  const auto text = [](int64_t bytes) {
    return MemoryText(static_cast<double>(bytes), /*has_units=*/true);
  };
  for (const Stash::Moved& each : parcel.moved)
    parcel.bytes += static_cast<int64_t>(each.from.nbytes());
  const absl::Status status = Catching([&] {
    if (limit_ && on_host_ + parcel.bytes > *limit_)
      return absl::UnknownError("max_host_memory is " + text(*limit_));
    if (!pool_) pool_.emplace(/*pins=*/!streams_.on_host());
    for (const Stash::Moved& each : parcel.moved)
      parcel.pieces.push_back(
          pool_->Take(static_cast<int64_t>(each.from.nbytes())));
    return absl::OkStatus();
  });
  if (!status.ok()) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the host is out of memory for the %s that stage %d has saved, beside "
        "the %s "
        "that are offloaded already (%s); tune with a lower limit on host "
        "memory",
        text(parcel.bytes), stage, text(on_host_), status.message()));
  }
  on_host_ += parcel.bytes;
  return absl::OkStatus();
}

absl::Status Copier::Copy(const Action& action, const Parcel& parcel) {
  const bool leaves = action.kind == ActionKind::kOffload;
  const HookEvent event = {.kind = HookKind::kCopy,
                           .action = action,
                           .finished = streams_.on_host(),
                           .stream = streams_.stream(StreamId::kCopy)};
  return reporter_.Around(event, [&](HookEvent&) {
    const c10::OptionalStreamGuard on_copy_stream(event.stream);
    for (size_t index = 0; index < parcel.moved.size(); ++index) {
      const at::Tensor bytes =
          at::empty({0}, at::dtype(at::kByte).device(streams_.device()))
              .set_(leaves ? parcel.moved[index].from : parcel.moved[index].to);
      int64_t done = 0;
      for (const HostPool::Piece& piece : parcel.pieces[index]) {
        const at::Tensor here = bytes.narrow(0, done, piece.size);
        const at::Tensor there = pool_->BytesOf(piece);
        (leaves ? there : here)
            .copy_(leaves ? here : there, /*non_blocking=*/true);
        done += piece.size;
      }
    }
    return absl::OkStatus();
  });
}

absl::Status Copier::Offload(const Action& action,
                             std::vector<Stash::Moved> moved,
                             std::shared_ptr<bool> is_back) {
  Parcel& parcel = parcels_[{action.stage, action.microbatch}] = {
      .moved = std::move(moved), .is_back = std::move(is_back)};
  PIPELOOM_RETURN_IF_ERROR(FindRoom(action.stage, parcel));
  return Copy(action, parcel);
}

void Copier::Evict(const Action& offload) {
  for (Stash::Moved& each : ParcelOf(offload).moved) each.from = {};
}

void Copier::Reserve(const Action& reload) {
  for (const Stash::Moved& each : ParcelOf(reload).moved) {
    const at::Tensor fresh =
        at::empty({static_cast<int64_t>(each.to.nbytes())},
                  at::dtype(at::kByte).device(streams_.device()));
    each.to.set_data_ptr_noswap(fresh.storage().set_data_ptr({}));
  }
}

absl::Status Copier::Reload(const Action& action) {
  const Parcel& parcel = ParcelOf(action);
  PIPELOOM_RETURN_IF_ERROR(Copy(action, parcel));
  for (const std::vector<HostPool::Piece>& pieces : parcel.pieces)
    pool_->Return(pieces);
  on_host_ -= parcel.bytes;
  return absl::OkStatus();
}

void Copier::HandBack(const Action& backward) {
  const auto parcel = parcels_.extract({backward.stage, backward.microbatch});
  if (!parcel.empty()) *parcel.mapped().is_back = true;
}

void Copier::Clear() {
  if (!pool_) return;
  // Copies may still be running.
  IgnoringErrors([&] {
    streams_.Order(streams_.stream(StreamId::kCopy),
                   streams_.stream(StreamId::kCompute));
  });
  parcels_.clear();
  pool_.reset();
  on_host_ = 0;
}

}  // namespace pipeloom::internal

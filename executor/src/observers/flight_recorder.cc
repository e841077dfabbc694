#include "executor/src/observers/flight_recorder.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <limits>
#include <string>
#include <utility>

#include "executor/src/observers/flight_identity.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

using flight::Slot;

constexpr std::chrono::milliseconds kHeartbeat(100);
// How long a failure waits to learn where the device stands.
constexpr std::chrono::milliseconds kLastPoll(300);
constexpr int kLeastCapacity = 2000;
constexpr int kMostCapacity = 250'000;

std::vector<std::string> DtypeNames() {
  std::vector<std::string> names(c10::NumScalarTypes);
  for (size_t type = 0; type < names.size(); ++type) {
    names[type] = c10::toString(static_cast<c10::ScalarType>(type));
  }
  return names;
}

void DescribePayload(absl::Span<const at::Tensor> tensors, Slot& slot) {
  slot.bytes = 0;
  slot.tensors = 0;
  uint32_t hash = 0;
  const auto mix = [&](int64_t value) {
    hash = (hash ^ static_cast<uint32_t>(value + 1)) * 0x01000193;
  };
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined()) continue;
    const at::IntArrayRef sizes = tensor.sizes();
    const auto dtype = static_cast<uint8_t>(tensor.scalar_type());
    if (slot.tensors++ == 0) {
      slot.dtype = dtype;
      slot.num_dims = std::min<size_t>(sizes.size(), 255);
      for (size_t i = 0; i < sizes.size() && i < Slot::kDims; ++i) {
        slot.dims[i] =
            std::min<int64_t>(sizes[i], std::numeric_limits<uint32_t>::max());
      }
    }
    slot.bytes += tensor.numel() * tensor.element_size();
    mix(dtype);
    for (int64_t size : sizes) mix(size);
  }
  slot.hash = hash;
}

}  // namespace

std::string FlightRecorder::FolderOf(const FlightRecorderOptions& settings) {
  if (!settings.enabled) return "";
  const char* variable = std::getenv("PIPELOOM_FLIGHT_RECORD");
  return settings.folder.empty() && variable != nullptr ? variable
                                                        : settings.folder;
}

absl::StatusOr<std::unique_ptr<FlightRecorder>> FlightRecorder::Attach(
    const ExecutorOptions& options, const Plan& plan, Hooks& hooks) {
  const FlightRecorderOptions& settings = options.flight_recorder;
  const std::string folder = FolderOf(settings);
  if (folder.empty()) return nullptr;
  // A step has about half as many entries as its Plan has steps.
  const int capacity = static_cast<int>(
      std::clamp<size_t>(2 * plan.ranks[options.transport->rank()].steps.size(),
                         kLeastCapacity, kMostCapacity));
  PIPELOOM_ASSIGN_OR_RETURN(
      std::unique_ptr<flight::Writer> writer,
      flight::Writer::Create({folder, Identify(options, plan), DtypeNames(),
                              settings.capacity.value_or(capacity),
                              settings.note_signals}));
  auto recorder =
      std::make_unique<FlightRecorder>(std::move(writer), *options.transport);
  FlightRecorder* self = recorder.get();
  hooks.AddPre([self](const HookEvent& event) {
    self->Enter(event);
    return absl::OkStatus();
  });
  hooks.AddPost([self](const HookEvent& event) {
    self->Leave(event);
    return absl::OkStatus();
  });
  hooks.AddAbort([self](const absl::Status& reason) { self->Fail(reason); });
  return recorder;
}

FlightRecorder::FlightRecorder(std::unique_ptr<flight::Writer> writer,
                               const Transport& transport)
    : writer_(std::move(writer)),
      transport_(transport),
      heart_([this] { KeepBeating(); }) {}

FlightRecorder::~FlightRecorder() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  heart_.join();
  if (poller_.joinable()) poller_.join();
}

Slot& FlightRecorder::Begin(const HookEvent& event, FlightKind kind) {
  Slot& slot = writer_->Next();
  slot.kind = kind;
  slot.call = call_;
  slot.step = event.step;
  slot.flags = event.training ? flight::kTraining : 0;
  slot.start = flight::Now();
  slot.end = kind < FlightKind::kCompute ? slot.start : 0;
  slot.done = 0;
  return slot;
}

void FlightRecorder::Enter(const HookEvent& event) {
  FlightKind kind = FlightKind::kWait;
  switch (event.kind) {
    case HookKind::kStep:
      ++call_;
      Begin(event, FlightKind::kStepBegin);
      writer_->Commit();
      return;
    // It waits for no other rank.
    case HookKind::kCopy:
      return;
    case HookKind::kCompute:
      kind = FlightKind::kCompute;
      break;
    case HookKind::kMessage:
      kind = FlightKind::kMessage;
      break;
    case HookKind::kCollective:
      kind = FlightKind::kCollective;
      break;
    case HookKind::kWait:
      break;
  }
  Slot& slot = Begin(event, kind);
  slot.queue = event.queue;
  slot.is_collective = event.collective != nullptr;
  if (const Collective* collective = event.collective) {
    slot.subject_kind = static_cast<uint8_t>(collective->kind);
    slot.stage = collective->subject;
    const size_t count = collective->ranks.size();
    slot.num_ranks = count <= Slot::kRanks ? count : 0;
    std::copy_n(collective->ranks.begin(), slot.num_ranks, slot.ranks);
  } else {
    slot.subject_kind = static_cast<uint8_t>(event.action.kind);
    slot.stage = event.action.stage;
    slot.microbatch = event.action.microbatch;
    slot.other_stage = event.action.other_stage;
    slot.peer = event.peer;
  }
  if (kind == FlightKind::kMessage || kind == FlightKind::kCollective) {
    DescribePayload(event.tensors, slot);
  }
  open_.push_back(writer_->Commit());
}

void FlightRecorder::Leave(const HookEvent& event) {
  if (event.kind == HookKind::kCopy) return;
  if (event.kind == HookKind::kStep) {
    Begin(event, FlightKind::kStepEnd);
    writer_->Commit();
    return;
  }
  const uint64_t entry = open_.back();
  open_.pop_back();
  const bool enqueued = event.stream.has_value() && !event.finished;
  writer_->End(entry, enqueued);
  if (enqueued) Mark(event, entry);
}

void FlightRecorder::Mark(const HookEvent& event, uint64_t entry) {
  Marker marker = {c10::Event(event.stream->device_type()), entry,
                   event.kind == HookKind::kCompute};
  std::unique_lock lock(mutex_);
  if (!spare_events_.empty()) {
    marker.event = std::move(spare_events_.back());
    spare_events_.pop_back();
  }
  // A full device queue blocks this call, and the heartbeat must go on.
  lock.unlock();
  marker.event.record(*event.stream);
  lock.lock();
  markers_[event.stream->id()].push_back(std::move(marker));
  if (!poller_.joinable()) poller_ = std::thread([this] { KeepPolling(); });
}

void FlightRecorder::PollDevice(std::unique_lock<std::mutex>& lock) {
  for (auto& [stream, markers] : markers_) {
    for (; !markers.empty(); markers.pop_front()) {
      // Adding to a deque leaves its front where it is.
      Marker& marker = markers.front();
      lock.unlock();
      // A device in error may throw, and then has got no further.
      const bool done = Catching([&]() -> absl::StatusOr<bool> {
                          const c10::DeviceGuard device(marker.event.device());
                          return marker.event.query();
                        }).value_or(false);
      lock.lock();
      if (!done) break;
      // An abort ends transfers and the waits for them, but not as done.
      if (!failed_ || marker.is_compute) writer_->Done(marker.entry);
      spare_events_.push_back(std::move(marker.event));
    }
  }
}

void FlightRecorder::KeepPolling() {
  transport_.AdoptThread();
  std::unique_lock lock(mutex_);
  for (bool last = false; !last;) {
    changed_.wait_for(lock, kHeartbeat,
                      [&] { return stopping_ || poll_wanted_; });
    last = stopping_;
    const bool wanted = poll_wanted_;
    PollDevice(lock);
    if (!wanted) continue;
    poll_wanted_ = false;
    changed_.notify_all();
  }
}

void FlightRecorder::Fail(const absl::Status& reason) {
  std::unique_lock lock(mutex_);
  if (poller_.joinable()) {
    poll_wanted_ = true;
    changed_.notify_all();
    changed_.wait_for(lock, kLastPoll, [&] { return !poll_wanted_; });
  }
  writer_->Fail(reason);
  failed_ = true;
  changed_.notify_all();
}

void FlightRecorder::KeepBeating() {
  std::unique_lock lock(mutex_);
  for (bool flushed = false; !stopping_;) {
    changed_.wait_for(lock, kHeartbeat,
                      [&] { return stopping_ || failed_ != flushed; });
    writer_->Beat();
    if (failed_ == flushed) continue;
    flushed = true;
    lock.unlock();
    writer_->Flush();
    lock.lock();
  }
}

}  // namespace pipeloom::internal

#include "pipeloom/executor/internal/flight_recorder.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <limits>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

using flight::Slot;

constexpr std::chrono::milliseconds kHeartbeat(100);
constexpr int kLeastCapacity = 2000;
constexpr int kMostCapacity = 250'000;

// Where the transports do not know the job's ranks, pipelines are taken to be
// consecutive: first by replica, then by shard group.
FlightIdentity Identify(const ExecutorOptions& options, const Plan& plan) {
  const Transport& transport = *options.transport;
  const int size = transport.size();
  std::vector<const Transport*> groups;
  if (options.data_parallel) groups.push_back(options.data_parallel.get());
  for (const ShardGroup& group : options.shard_groups) {
    groups.push_back(group.transport.get());
  }
  int pipeline = 0;
  int stride = 1;
  bool known = !transport.world_ranks().empty() || size == 1;
  for (const Transport* group : groups) {
    pipeline += stride * group->rank();
    stride *= group->size();
    known = known && !group->world_ranks().empty();
  }
  FlightIdentity identity = {.rank = transport.rank(),
                             .members = transport.world_ranks(),
                             .pid = getpid(),
                             .plan_name = plan.name,
                             .plan_digest = Digest(plan),
                             .transport = transport.name(),
                             .device = transport.device().str(),
                             .release = PIPELOOM_VERSION};
  if (known && identity.members.empty()) {
    known = !groups.empty();
    if (known) identity.members = {groups[0]->world_ranks()[groups[0]->rank()]};
  }
  if (known && groups.empty()) {
    // Pipelines are either runs of ranks or interleaved.
    const int first = std::ranges::min(identity.members);
    const bool is_run = std::ranges::max(identity.members) - first < size;
    pipeline = is_run ? first / size : first;
  }
  identity.pipeline = options.flight_recorder.pipeline.value_or(pipeline);
  const auto numbered = [](int first, int step, int count) {
    std::vector<int> ranks(count);
    for (int i = 0; i < count; ++i) ranks[i] = first + i * step;
    return ranks;
  };
  if (!known) identity.members = numbered(identity.pipeline * size, 1, size);
  identity.global_rank = identity.members.at(identity.rank);
  stride = size;
  for (const Transport* group : groups) {
    (group == options.data_parallel.get() ? identity.replicas
                                          : identity.shards.emplace_back()) =
        known ? group->world_ranks()
              : numbered(identity.global_rank - stride * group->rank(), stride,
                         group->size());
    stride *= group->size();
  }

  std::array<char, 256> host = {};
  gethostname(host.data(), host.size() - 1);
  identity.host = host.data();
  const char* restarts = std::getenv("TORCHELASTIC_RESTART_COUNT");
  if (restarts == nullptr || !absl::SimpleAtoi(restarts, &identity.attempt)) {
    identity.attempt = 0;
  }
  return identity;
}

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

absl::StatusOr<std::unique_ptr<FlightRecorder>> FlightRecorder::Attach(
    const ExecutorOptions& options, const Plan& plan, Hooks& hooks) {
  const FlightRecorderOptions& settings = options.flight_recorder;
  std::string folder = settings.folder;
  if (const char* variable = std::getenv("PIPELOOM_FLIGHT_RECORD");
      folder.empty() && variable != nullptr) {
    folder = variable;
  }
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
  auto recorder = std::make_unique<FlightRecorder>(std::move(writer));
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

FlightRecorder::FlightRecorder(std::unique_ptr<flight::Writer> writer)
    : writer_(std::move(writer)), heart_([this] { KeepBeating(); }) {}

FlightRecorder::~FlightRecorder() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  heart_.join();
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
  const bool on_comm =
      event.kind == HookKind::kMessage || event.kind == HookKind::kCollective;
  markers_[on_comm].push_back(std::move(marker));
}

void FlightRecorder::PollDevice() {
  // A device in error may throw, and then has got no further.
  Catching([&] {
    for (std::deque<Marker>& markers : markers_) {
      for (; !markers.empty() && markers.front().event.query();
           markers.pop_front()) {
        // An abort ends transfers and the waits for them, but not as done.
        if (!failed_ || markers.front().is_compute) {
          writer_->Done(markers.front().entry);
        }
        spare_events_.push_back(std::move(markers.front().event));
      }
    }
    return absl::OkStatus();
  }).IgnoreError();
}

void FlightRecorder::Fail(const absl::Status& reason) {
  const std::lock_guard lock(mutex_);
  PollDevice();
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
    PollDevice();
    if (failed_ == flushed) continue;
    flushed = true;
    lock.unlock();
    writer_->Flush();
    lock.lock();
  }
}

}  // namespace pipeloom::internal

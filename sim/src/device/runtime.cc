#include "sim/src/device/runtime.h"

#include <algorithm>
#include <condition_variable>
#include <utility>

#include "absl/strings/str_cat.h"

namespace pipeloom::sim::internal {
namespace {

// The device is slow: a host gets "not yet" this many times for each record,
// and one more poll in a row counts as a host wait.
constexpr int kSlowPolls = 3;
// This many polls in a row count as blocking, for finding deadlocks.
constexpr int kEndlessPolls = 200;
constexpr size_t kMaxFindings = 32;

struct Globals {
  Globals() {
    for (int i = 0; i < kNumDevices; ++i) {
      devices[i].index = i;
      devices[i].shared = nobody;
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::shared_ptr<Shared> nobody = std::make_shared<Shared>(MachineOptions{});
  std::array<Device, kNumDevices> devices;
};

// Never destroyed: tensors in static storage may be freed at any time.
Globals& TheGlobals() {
  static auto* const globals = new Globals;
  return *globals;
}

// What this thread has seen finish on a device of which it is not the host. It
// orders nothing unless the thread goes on to issue work there; otherwise a
// watchdog's polls would hide races.
struct Seen {
  int64_t generation = -1;
  Clock clock;
  double time = 0;
};
thread_local std::array<Seen, kNumDevices> seen;
thread_local bool relaxed_capture = false;

void Learn(Device& device, const Op& op) {
  device.observed.Join(op.clock);
  Seen& mine = seen[device.index];
  if (mine.generation != device.generation) mine = {device.generation};
  mine.clock.Join(op.clock);
  mine.time = std::max(mine.time, op.end);
  if (device.host == std::this_thread::get_id()) BecomeHost(device);
}

// Moves the head of `stream` as far as it goes, and says whether it moved.
bool Step(Stream& stream) {
  if (stream.queue.empty()) return false;
  Op& op = *stream.queue.front();
  const bool starts = !op.started;
  if (starts) {
    for (const auto& earlier : op.after) {
      if (!earlier->done) return false;
      op.start = std::max(op.start, earlier->end);
    }
    if (op.IsHeldBack()) return false;
    if (op.behind) op.start = std::max(op.start, op.behind->start);
    op.after.clear();
    op.behind.reset();
    op.start = std::max(op.start, stream.time);
    op.end = op.start + op.duration;
    op.started = true;
  }
  if (op.task && !op.cancelled) {
    const Task::Outcome outcome = op.task->Run(op);
    if (outcome != Task::Outcome::kDone) {
      return starts || outcome == Task::Outcome::kMoved;
    }
  }
  op.done = true;
  op.task.reset();
  stream.time = op.end;
  stream.queue.pop_front();
  return true;
}

// Runs what heads the stream up to its first task.
bool StepToTask(Stream& stream) {
  bool moved = false;
  while (!stream.queue.empty() && !stream.queue.front()->task && Step(stream)) {
    moved = true;
  }
  return moved;
}

// Moves one stream of the machine, if any can move.
bool StepAny(Shared& shared) {
  const int first = static_cast<int>(shared.random() % kNumDevices);
  for (int i = 0; i < kNumDevices; ++i) {
    Device& device = Devices()[(first + i) % kNumDevices];
    if (device.shared.get() != &shared) continue;
    for (Stream& stream : device.streams) {
      if (StepToTask(stream) || Step(stream)) return true;
    }
  }
  return false;
}

Blocked WaitFor(const std::shared_ptr<Op>& op) {
  return {absl::StrCat("waits for ", op->what), [op] {
            return op->pending() ? std::vector{op->actor}
                                 : std::vector<Actor>();
          }};
}

}  // namespace

Lock Acquire() { return Lock(TheGlobals().mutex); }
std::array<Device, kNumDevices>& Devices() { return TheGlobals().devices; }
void RelaxCaptureMode() { relaxed_capture = true; }

void WakeHosts() { TheGlobals().changed.notify_all(); }

void Clock::Raise(int stream, int64_t count) {
  if (stream >= counts_.size()) counts_.resize(stream + 1);
  counts_[stream] = std::max(counts_[stream], count);
}

void Clock::Join(const Clock& other) {
  for (int i = 0; i < other.counts_.size(); ++i) Raise(i, other.counts_[i]);
}

std::string ToString(Actor actor) {
  return actor.stream == Actor::kHost
             ? absl::StrCat("the host of sim:", actor.device)
             : absl::StrCat("sim:", actor.device, " stream ", actor.stream);
}

Shared::Shared(const MachineOptions& options)
    : options(options), random(options.seed) {
  constexpr Timing kTimings[] = {Timing::kLate, Timing::kRandom,
                                 Timing::kSerial};
  this->options.timing = options.timing.value_or(kTimings[options.seed % 3]);
  this->options.buffered_sends =
      options.buffered_sends.value_or(options.seed % 6 >= 3);
}

bool Shared::Chance(int percent) {
  return options.timing == Timing::kRandom && random() % 100 < percent;
}

void Shared::Note(std::vector<std::string>& list, std::string finding) {
  if (list.size() < kMaxFindings && std::ranges::count(list, finding) == 0) {
    list.push_back(std::move(finding));
  }
}

Stream& Device::stream(int id) {
  if (id >= streams.size()) streams.resize(id + 1);
  return streams[id];
}

void Reset(Device& device, std::shared_ptr<Shared> shared) {
  for (Stream& stream : device.streams) {
    for (const auto& op : stream.queue) {
      op->done = true;
      op->after.clear();
      op->behind.reset();
      op->task.reset();
    }
  }
  device = {.index = device.index,
            .generation = device.generation + 1,
            .claimed = shared != nullptr,
            .shared = shared ? std::move(shared) : TheGlobals().nobody};
  WakeHosts();
}

void BecomeHost(Device& device) {
  device.host = std::this_thread::get_id();
  device.blocked = {};
  const Seen& mine = seen[device.index];
  if (mine.generation != device.generation) return;
  device.host_clock.Join(mine.clock);
  device.host_time = std::max(device.host_time, mine.time);
}

Clock HostKnowledge(const Device& device) {
  Clock clock = device.host_clock;
  const Seen& mine = seen[device.index];
  if (mine.generation == device.generation) clock.Join(mine.clock);
  return clock;
}

std::shared_ptr<Op> Issue(Actor actor, Op op) {
  Device& device = Devices()[actor.device];
  BecomeHost(device);
  Stream& stream = device.stream(actor.stream);
  if (stream.reserved != nullptr) {
    Shared::Note(device.shared->report.violations,
                 absl::StrCat(op.what, " was issued on ", ToString(actor), " ",
                              stream.reserved));
  }
  stream.clock.Join(device.host_clock);
  stream.clock.Raise(actor.stream, stream.clock[actor.stream] + 1);
  op.actor = actor;
  op.generation = device.generation;
  op.clock = stream.clock;
  op.start = device.host_time;
  stream.last = std::make_shared<Op>(std::move(op));
  stream.queue.push_back(stream.last);
  return stream.last;
}

void Advance(Device& device) {
  // What has no task changes nothing for another host, so none is woken.
  for (Stream& stream : device.streams) StepToTask(stream);
  Shared& shared = *device.shared;
  if (shared.Chance(10)) RunUntil(shared, [&] { return shared.Chance(20); });
}

bool RunUntil(Shared& shared, const std::function<bool()>& ready) {
  bool moved = false;
  bool result = ready();
  while (!result && StepAny(shared)) {
    moved = true;
    result = ready();
  }
  if (moved) WakeHosts();
  return result;
}

void Await(Lock& lock, Device& device, Blocked blocked,
           const std::function<bool()>& ready) {
  const std::shared_ptr<Shared> shared = device.shared;
  const bool is_host = device.host == std::this_thread::get_id();
  if (is_host) device.blocked = std::move(blocked);
  while (!RunUntil(*shared, ready)) {
    if (BreakDeadlock(*shared)) continue;
    shared->options.around_sleep([&] {
      TheGlobals().changed.wait(lock);
      lock.unlock();
    });
    lock.lock();
  }
  if (is_host) device.blocked = {};
}

void AwaitData(Lock& lock, const std::shared_ptr<Op>& op) {
  if (!op->pending()) return;
  Await(lock, Devices()[op->actor.device], WaitFor(op),
        [&] { return !op->pending(); });
}

void MaybeDrain(Lock& lock, Device& device) {
  Shared& shared = *device.shared;
  if (shared.options.timing != Timing::kSerial && !shared.Chance(2)) return;
  BecomeHost(device);
  for (int id = 0; id < device.streams.size(); ++id) {
    const std::shared_ptr<Op> last = device.streams[id].last;
    if (!last || last->done) continue;
    Await(lock, device, WaitFor(last),
          [&] { return last->done || device.stalled; });
  }
}

void Synchronize(Lock& lock, std::shared_ptr<Op> op) {
  Device& device = Devices()[op->actor.device];
  Await(lock, device, WaitFor(op), [&] { return op->done; });
  if (op->generation == device.generation) Learn(device, *op);
}

int PollInVain(Device& device, Blocked blocked) {
  if (device.host != std::this_thread::get_id()) return 0;
  blocked.polls =
      device.blocked.polled == blocked.polled ? device.blocked.polls + 1 : 1;
  if (blocked.polls < kEndlessPolls) blocked.waits_for = nullptr;
  device.blocked = std::move(blocked);
  return device.blocked.polls;
}

bool Query(const std::shared_ptr<Op>& op) {
  Device& device = Devices()[op->actor.device];
  if (op->generation != device.generation) return true;
  Shared& shared = *device.shared;
  if (device.capturing && !relaxed_capture) {
    Shared::Note(shared.report.violations,
                 "the query of an event has spoilt the capture of a graph");
  }
  if (!op->KnownTo(device.observed)) {
    if (device.host == std::this_thread::get_id()) {
      Blocked blocked = WaitFor(op);
      blocked.polled = op.get();
      if (PollInVain(device, std::move(blocked)) == kSlowPolls + 1) {
        ++shared.report.host_waits;
      }
      if (++op->polls <= kSlowPolls) return false;
    }
    if (!RunUntil(shared, [&] { return op->done; })) {
      BreakDeadlock(shared);
      return false;
    }
  }
  Learn(device, *op);
  return true;
}

}  // namespace pipeloom::sim::internal

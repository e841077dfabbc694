// The simulated accelerator's streams.
//
// An operator runs on the host when it is issued, and only its place on the
// stream is queued. A transfer is a Task, which runs when the stream reaches
// it. No thread stands for the device: whoever waits moves the streams on.
//
// One mutex guards everything here; a function that takes no Lock needs it
// held all the same.

#ifndef PIPELOOM_SIM_SRC_DEVICE_RUNTIME_H_
#define PIPELOOM_SIM_SRC_DEVICE_RUNTIME_H_

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "pipeloom/sim/options.h"

namespace pipeloom::sim::internal {

using Lock = std::unique_lock<std::mutex>;
Lock Acquire();

// A vector clock over one device's streams: how many operations of each are
// known to be over.
class Clock {
 public:
  int64_t operator[](int stream) const {
    return stream < counts_.size() ? counts_[stream] : 0;
  }
  void Raise(int stream, int64_t count);
  void Join(const Clock& other);

 private:
  std::vector<int64_t> counts_;
};

struct Op;

// A stream, or with kHost the thread that issues a device's work.
struct Actor {
  static constexpr int kHost = -1;

  int device = 0;
  int stream = kHost;

  friend auto operator<=>(const Actor&, const Actor&) = default;
};
std::string ToString(Actor actor);

// Work that runs only once it heads its stream.
class Task {
 public:
  enum class Outcome { kStuck, kMoved, kDone };

  virtual ~Task() = default;
  virtual Outcome Run(Op& op) = 0;
  // Those that must all move before a stuck task can finish.
  virtual std::vector<Actor> WaitsFor() const { return {}; }
};

struct Op {
  std::string what;
  Actor actor;
  // That of the device when this was issued.
  int64_t generation = 0;
  // What happens before its end, itself included.
  Clock clock;
  // Operations of other streams that must be done before it starts.
  std::vector<std::shared_ptr<Op>> after;
  // On the streams' own clock, it starts no sooner than this one has. Unless
  // the two `may_overlap`, it is not run until that one is done.
  std::shared_ptr<Op> behind;
  bool may_overlap = false;
  bool IsHeldBack() const {
    return behind && behind->pending() && !(may_overlap && behind->started);
  }
  std::unique_ptr<Task> task;

  // On the streams' own clock.
  double start = 0;
  double duration = 0;
  double end = 0;

  bool started = false;
  bool done = false;
  // Its task will not run, or not run further.
  bool cancelled = false;
  int polls = 0;

  int64_t number() const { return clock[actor.stream]; }
  bool KnownTo(const Clock& other) const {
    return other[actor.stream] >= number();
  }
  // Whether it is yet to touch its memory.
  bool pending() const { return !done && !cancelled; }
};

struct Stream {
  std::deque<std::shared_ptr<Op>> queue;
  std::shared_ptr<Op> last;
  Clock clock;
  double time = 0;
  // If set, why nothing may be issued here now.
  const char* reserved = nullptr;
  // See JudgeFreesAtReuse().
  bool judged_at_reuse = false;
};

// What the devices of one Machine share.
struct Shared {
  explicit Shared(const MachineOptions& options);

  // True `percent` times in a hundred under Timing::kRandom, else never.
  bool Chance(int percent);
  // Adds to one of the report's lists, which are bounded.
  static void Note(std::vector<std::string>& list, std::string finding);

  MachineOptions options;
  std::mt19937_64 random;
  Report report;
  // Must cancel the tasks of the cycle, so that its hosts wake.
  std::function<void()> on_deadlock;
};

// Why a host cannot issue more work.
struct Blocked {
  std::string what;
  std::function<std::vector<Actor>()> waits_for;
  // For a host that polls: what, and how many times in a row.
  const void* polled = nullptr;
  int polls = 0;
};

struct Block;

struct Device {
  Stream& stream(int id);

  int index = 0;
  // Changes whenever a Machine takes or leaves the device. What was issued in
  // an earlier generation is over.
  int64_t generation = 0;
  bool claimed = false;
  std::shared_ptr<Shared> shared;
  std::deque<Stream> streams;
  // The thread that issued last, what it knows to be over, and its time.
  std::thread::id host;
  Clock host_clock;
  double host_time = 0;
  // What any thread has been told is over.
  Clock observed;
  Blocked blocked;
  // Set once the device may never drain, so that serial timing stops trying.
  bool stalled = false;
  // While it is set, no query of an event returns.
  bool queries_block = false;
  bool capturing = false;
  // The NCCL kernel that was launched last, and its communicator's number.
  std::pair<int, std::shared_ptr<Op>> last_collective;
  // Free blocks by stream and size.
  std::map<std::pair<int, size_t>, std::vector<std::shared_ptr<Block>>> pool;
  int64_t allocated_bytes = 0;
  int64_t peak_bytes = 0;
};

std::array<Device, kNumDevices>& Devices();

// Drops the device's work and history, and gives it to `shared`, or to nobody.
void Reset(Device& device, std::shared_ptr<Shared> shared);

// Makes the calling thread the device's host, which it stays until another
// issues work there.
void BecomeHost(Device& device);
// What the device's host, or the calling thread, knows to be over.
Clock HostKnowledge(const Device& device);

// Enqueues `op`, whose `what`, `after`, `task` and `duration` may be set.
// Nothing runs until Advance(), so its memory can be declared first.
std::shared_ptr<Op> Issue(Actor stream, Op op);

// Moves the device on as the timing says, after a call that issued work.
void Advance(Device& device);

// Before a call that may synchronise a real device: waits for all its work, if
// the timing says so. That is no host wait, and orders nothing.
void MaybeDrain(Lock& lock, Device& device);

// Moves the streams until `ready`, sleeping while only another host can help.
void Await(Lock& lock, Device& device, Blocked blocked,
           const std::function<bool()>& ready);
// Waits until `op` has touched its memory. That is no host wait either.
void AwaitData(Lock& lock, const std::shared_ptr<Op>& op);

// A host's wait for, and test of, the end of `op`.
void Synchronize(Lock& lock, std::shared_ptr<Op> op);
bool Query(const std::shared_ptr<Op>& op);

// Notes that the host has polled in vain, which counts as being blocked once it
// has done nothing else for long. Returns the number of polls in a row.
int PollInVain(Device& device, Blocked blocked);

// Moves the machine's streams until `ready` or until none can move. Returns
// `ready()`.
bool RunUntil(Shared& shared, const std::function<bool()>& ready);

// Exempts the calling thread's queries from the rules of a capture.
void RelaxCaptureMode();

// Has every sleeping host look again.
void WakeHosts();

// Reports and breaks a cycle of waits, if there is one. No stream of the
// machine may be able to move.
bool BreakDeadlock(Shared& shared);

}  // namespace pipeloom::sim::internal

#endif  // PIPELOOM_SIM_SRC_DEVICE_RUNTIME_H_

// Owns an executor's failure: notices it, announces it once, and ends all
// waits.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_WATCHDOG_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_WATCHDOG_H_

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "pipeloom/executor/hooks.h"
#include "pipeloom/executor/transport.h"
#include "pipeloom/ir/plan.h"

namespace pipeloom::internal {

// "2F5 (stage 2, microbatch 5)", for a message about where a rank is.
std::string DescribePlace(const PlanStep& step);

// Watches while a call runs, and afterwards for as long as the
// device has work of ours. It fails the executor when a transport reports an
// error, or when nothing has moved for the timeout.
class Watchdog {
 public:
  struct Options {
    int rank = 0;
    std::vector<std::shared_ptr<Transport>> transports;
    std::chrono::milliseconds timeout;
    std::chrono::milliseconds first_timeout;
    // The flight records' folder, if there are any.
    std::string records;
  };

  Watchdog(Options options, Hooks& hooks);
  ~Watchdog();

  // The issuing thread brackets each call with these. `first` picks the longer
  // timeout. `activity` is the place reported while no step has been reached.
  void Enter(bool first, const char* activity);
  void SetActivity(std::string activity);
  void Leave();

  // Watches and aborts a further transport too. They are destroyed with the
  // watchdog, in the order in which they were added.
  void Add(const std::shared_ptr<Transport>& transport);

  // The host has got as far as `step`, which must last until the device is
  // idle and a new activity is set.
  void Reach(const PlanStep* step) {
    place_.store(step, std::memory_order_relaxed);
    progress_.store(progress_.load(std::memory_order_relaxed) + 1,
                    std::memory_order_relaxed);
  }
  // Counts it as progress when `stream` finishes what it has been given so far.
  void Track(const c10::Stream& stream);
  // Blocks until all that was tracked has finished, or the executor has failed.
  absl::Status AwaitDevice();

  // Returns the failure, or the first error that a transport knows of.
  absl::Status Check();

  // The rest is safe from any thread.
  void SetTimeout(std::chrono::milliseconds timeout);
  // The first call runs the abort hooks and aborts the transports.
  void Fail(const absl::Status& cause);
  // Fail(), then returns the first failure once the transports are aborted, so
  // that buffers in flight may be freed. Not for abort hooks to call.
  absl::Status FailAndWait(const absl::Status& reason);
  bool failed() const { return failed_.load(std::memory_order_relaxed); }
  absl::Status status() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Tracked {
    c10::Event event;
    const PlanStep* place;
    bool first;
  };

  // Calls `check` every tick, and fails the executor at its first error.
  void Watch(absl::Status (Watchdog::*check)());
  std::vector<std::shared_ptr<Transport>> transports() const;
  absl::Status CheckProgress();
  absl::Status RetireFinished();

  const Options options_;
  Hooks& hooks_;
  std::atomic<const PlanStep*> place_ = nullptr;
  std::atomic<uint64_t> progress_ = 0;
  std::atomic<bool> failed_ = false;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::chrono::milliseconds timeout_;
  // Empty between calls.
  std::string activity_;
  std::vector<std::shared_ptr<Transport>> transports_;
  bool first_ = false;
  uint64_t seen_progress_ = 0;
  Clock::time_point last_progress_;
  std::deque<Tracked> tracked_;
  // An event may be recorded again only once nobody polls it.
  std::vector<c10::Event> spare_events_;
  absl::Status failure_;
  bool aborted_ = false;
  bool stopping_ = false;
  // Asking a device about an event can block behind a call that is stuck on it.
  // So that is done under this lock alone, and not by the thread that keeps
  // time.
  std::mutex poll_mutex_;
  std::thread timer_;
  std::thread poller_;
};

// Calls `done` until it holds, with pauses that grow from none to 200 us.
template <typename Done>
void PollUntil(Done done) {
  for (int tries = 0; !done(); ++tries) {
    if (tries < 50) {
      std::this_thread::yield();
    } else {
      tries = std::min(tries, 200);
      std::this_thread::sleep_for(std::chrono::microseconds(tries));
    }
  }
}

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_WATCHDOG_H_

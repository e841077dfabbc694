// The hooks that write a flight record. An executor makes one by itself when
// ExecutorOptions::flight_recorder or $PIPELOOM_FLIGHT_RECORD names a folder.

#ifndef PIPELOOM_EXECUTOR_SRC_OBSERVERS_FLIGHT_RECORDER_H_
#define PIPELOOM_EXECUTOR_SRC_OBSERVERS_FLIGHT_RECORDER_H_

#include <c10/core/Event.h>

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "flight/writer.h"
#include "pipeloom/executor/hooks.h"
#include "pipeloom/executor/options.h"

namespace pipeloom::internal {

class FlightRecorder {
 public:
  // Empty if the recorder is off.
  static std::string FolderOf(const FlightRecorderOptions& settings);
  // Returns null if the recorder is off. No hook may run once it is destroyed.
  static absl::StatusOr<std::unique_ptr<FlightRecorder>> Attach(
      const ExecutorOptions& options, const Plan& plan, Hooks& hooks);

  FlightRecorder(std::unique_ptr<flight::Writer> writer,
                 const Transport& transport);
  ~FlightRecorder();

  void SetRunId(uint64_t id) { writer_->SetRunId(id); }
  void SetReady() { writer_->SetReady(); }
  // Its hooks. Call them directly for work that other hooks are not to see.
  void Enter(const HookEvent& event);
  void Leave(const HookEvent& event);
  // Safe from any thread.
  void Fail(const absl::Status& reason);

 private:
  // An event behind the work of one entry.
  struct Marker {
    c10::Event event;
    uint64_t entry;
    bool is_compute;
  };

  flight::Slot& Begin(const HookEvent& event, FlightKind kind);
  void Mark(const HookEvent& event, uint64_t entry);
  // Notes how far the device has got. A query can block for as long as the
  // device hangs, so it runs on a thread of its own, and without the lock.
  void PollDevice(std::unique_lock<std::mutex>& lock);
  void KeepPolling();
  void KeepBeating();

  const std::unique_ptr<flight::Writer> writer_;
  const Transport& transport_;
  uint32_t call_ = 0;
  // The entries that the host is inside.
  std::vector<uint64_t> open_;

  std::mutex mutex_;
  std::condition_variable changed_;
  // For each stream, in order.
  std::map<c10::StreamId, std::deque<Marker>> markers_;
  std::vector<c10::Event> spare_events_;
  bool failed_ = false;
  bool stopping_ = false;
  bool poll_wanted_ = false;
  // Started with the first marker.
  std::thread poller_;
  std::thread heart_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_OBSERVERS_FLIGHT_RECORDER_H_

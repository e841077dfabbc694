// Writes a flight record through a shared mapping, which the kernel keeps when
// the process dies.

#ifndef PIPELOOM_FLIGHT_WRITER_H_
#define PIPELOOM_FLIGHT_WRITER_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "flight/layout.h"

namespace pipeloom::flight {

// Orders a field after earlier writes, for readers in any thread or process.
template <typename T>
void Publish(T& field, T value) {
  std::atomic_ref<T>(field).store(value, std::memory_order_release);
}

class Writer {
 public:
  struct Options {
    std::string folder;
    // Its attempt is raised until it names no existing file.
    FlightIdentity identity;
    std::vector<std::string> dtypes;
    // The least number of entries to keep.
    int capacity = 0;
    bool note_signals = false;
  };

  // Makes the folder if need be. The disk space is reserved here, so no later
  // write can fail.
  static absl::StatusOr<std::unique_ptr<Writer>> Create(Options options);
  // Marks the record closed.
  ~Writer();

  // One thread adds entries: it fills Next(), but for its number, and commits.
  Slot& Next() { return At(written_ + 1); }
  uint64_t Commit() {
    Next().number = written_ + 1;
    Publish(header_->written, ++written_);
    return written_;
  }
  // The host has left entry `number`, one of the latest.
  void End(uint64_t number, bool enqueued) {
    Slot& slot = At(number);
    if (slot.number != number) return;
    if (enqueued) slot.flags |= kEnqueued;
    Publish(slot.end, Now());
  }
  void SetRunId(uint64_t id) { Publish(header_->run_id, id); }
  void SetReady() { Publish(header_->ready, Now()); }

  // These may be called from other threads, one at a time.
  void Beat();
  // The device is past entry `number`, which may have been overwritten.
  void Done(uint64_t number);
  // Only the first counts.
  void Fail(const absl::Status& reason);
  // Sends the record to its disk, for readers on other hosts. May block.
  void Flush();

 private:
  Writer(int fd, void* memory, size_t bytes);

  Slot& At(uint64_t number) { return slots_[number & mask_]; }

  const int fd_;
  const size_t bytes_;
  Header* const header_;
  Slot* const slots_;
  const uint64_t mask_;
  uint64_t written_ = 0;
};

}  // namespace pipeloom::flight

#endif  // PIPELOOM_FLIGHT_WRITER_H_

// What the executors of one process that run on the same group have in common.

#ifndef PIPELOOM_EXECUTOR_SRC_AGREEMENT_SHARED_GROUP_H_
#define PIPELOOM_EXECUTOR_SRC_AGREEMENT_SHARED_GROUP_H_

#include <atomic>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "executor/src/run/streams.h"
#include "executor/src/run/watchdog.h"
#include "pipeloom/executor/transport.h"

namespace pipeloom::internal {

class SharedGroup {
 public:
  static std::shared_ptr<SharedGroup> Of(const Transport& transport);

  // One more than the number of the latest executor, which all ranks agree on.
  int next_executor() const { return executors_ + 1; }
  void NoteExecutor(int number) { executors_ = number; }

  // The transport between the members' hosts, or null if there can be none. It
  // is `group` itself on the CPU. All members call this. Executors share it, so
  // that ranks which call different ones still meet.
  absl::StatusOr<Transport*> ConnectHosts(Transport& group, Streams& streams,
                                          Watchdog& watchdog);

  // Keeps other threads' calls off the group, as they would swap messages.
  class Turn {
   public:
    // Throws if the executor fails meanwhile, or this thread has the turn.
    Turn(SharedGroup& group, const Watchdog& watchdog);
    ~Turn() { group_.user_ = std::thread::id(); }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

   private:
    SharedGroup& group_;
  };

 private:
  std::atomic<int> executors_ = 0;
  std::atomic<std::thread::id> user_;
  std::shared_ptr<Transport> channel_;
  // The same on all members that hold this channel.
  std::string channel_name_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_AGREEMENT_SHARED_GROUP_H_

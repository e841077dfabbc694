// The life of one NCCL communicator, shared between the thread that issues work
// and one that watches it.

#ifndef PIPELOOM_EXECUTOR_SRC_TRANSPORTS_NCCL_NCCL_COMMUNICATOR_H_
#define PIPELOOM_EXECUTOR_SRC_TRANSPORTS_NCCL_NCCL_COMMUNICATOR_H_

#include <c10/core/Storage.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "executor/src/transports/abort_support.h"
#include "pipeloom/executor/transports/nccl_api.h"

namespace pipeloom::internal {

// NCCL lets one thread at a time use a communicator, and an abort frees it. So
// every call is made under one mutex, which no wait holds.
class NcclCommunicator {
 public:
  using Deadline = std::chrono::steady_clock::time_point;

  // `borrowed` says that `comm` is the trainer's, and so may be blocking.
  NcclCommunicator(std::shared_ptr<NcclApi> api, NcclComm comm,
                   c10::Device device, bool borrowed);
  // The owner calls Close() or Abort() before it destroys this.

  NcclApi& api() const { return *api_; }

  // Makes `calls` as one group, and returns once that is on its stream. This
  // and Close() may throw.
  absl::Status Group(absl::FunctionRef<absl::Status(NcclComm)> calls);
  // Polls until the last call is no longer in progress.
  absl::Status Settle(Deadline deadline);
  // Polls until `done` or an error.
  absl::Status Await(absl::FunctionRef<bool()> done,
                     Deadline deadline = Deadline::max());
  // Finalises and destroys a communicator whose work has ended.
  absl::Status Close(Deadline deadline);

  // The rest is safe from any thread.

  // Keeps `error` if it is the first, and returns the first.
  absl::Status Fail(const absl::Status& error);
  absl::Status Health();
  // Called at most once, after Fail(). Keeps `in_flight` alive until NCCL has
  // let go of it, which may be after this returns.
  void Abort(std::vector<c10::Storage> in_flight);

 private:
  // What an abort that outlives this object needs.
  struct Handle {
    std::timed_mutex mutex;
    NcclComm comm = nullptr;
  };

  absl::Status Error();
  absl::StatusOr<NcclApi::Progress> Poll();
  absl::Status Settle(Deadline deadline, int eager_polls);

  const std::shared_ptr<NcclApi> api_;
  const std::shared_ptr<Handle> handle_;
  // Made current around NCCL's calls. Some select the communicator's device and
  // then the one that they found, which would open a context on device 0.
  const c10::Device device_;
  const bool borrowed_;
  // Whether the issuing thread has a call in progress. Under the handle's
  // mutex.
  bool settling_ = false;

  std::mutex error_mutex_;
  absl::Status error_;
  std::atomic<bool> failed_ = false;

  std::optional<Errand> aborter_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_TRANSPORTS_NCCL_NCCL_COMMUNICATOR_H_

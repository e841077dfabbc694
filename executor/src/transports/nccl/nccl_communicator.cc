#include "executor/src/transports/nccl/nccl_communicator.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

using Progress = NcclApi::Progress;
using std::chrono::microseconds;

// A group is launched by a thread that NCCL starts for it. That takes tens of
// microseconds, and the shortest sleep would add as much again.
constexpr int kLaunchPolls = 20'000;
constexpr int kOtherPolls = 64;

// A start-up takes seconds, so polls only yield at first, and then sleep for
// longer and longer.
class Backoff {
 public:
  explicit Backoff(int eager_polls = kOtherPolls) : eager_polls_(eager_polls) {}

  void Pause() {
    if (++polls_ <= eager_polls_) return std::this_thread::yield();
    std::this_thread::sleep_for(sleep_);
    sleep_ = std::min(sleep_ + sleep_ / 4, microseconds(1000));
  }

 private:
  const int eager_polls_;
  int64_t polls_ = 0;
  microseconds sleep_{20};
};

absl::Status CheckDeadline(NcclCommunicator::Deadline deadline) {
  if (std::chrono::steady_clock::now() < deadline) return absl::OkStatus();
  return absl::DeadlineExceededError("NCCL did not finish in time");
}

}  // namespace

NcclCommunicator::NcclCommunicator(std::shared_ptr<NcclApi> api, NcclComm comm,
                                   c10::Device device, bool borrowed)
    : api_(std::move(api)),
      handle_(std::make_shared<Handle>()),
      device_(device),
      borrowed_(borrowed) {
  handle_->comm = comm;
}

absl::Status NcclCommunicator::Error() {
  if (!failed_.load(std::memory_order_acquire)) return absl::OkStatus();
  const std::lock_guard lock(error_mutex_);
  return error_;
}

absl::Status NcclCommunicator::Fail(const absl::Status& error) {
  const std::lock_guard lock(error_mutex_);
  if (error_.ok()) error_ = error;
  failed_.store(true, std::memory_order_release);
  return error_;
}

absl::Status NcclCommunicator::Group(
    absl::FunctionRef<absl::Status(NcclComm)> calls) {
  {
    const c10::DeviceGuard guard(device_);
    const std::lock_guard lock(handle_->mutex);
    PIPELOOM_RETURN_IF_ERROR(Error());
    absl::Status status = api_->GroupStart();
    if (!status.ok()) return Fail(status);
    status = calls(handle_->comm);
    // Also after an error, or this thread's next call would join the group.
    const absl::StatusOr<Progress> progress = api_->GroupEnd();
    status.Update(progress.status());
    if (!status.ok()) return Fail(status);
    if (*progress == Progress::kDone) return absl::OkStatus();
    settling_ = true;
  }
  return Settle(Deadline::max(), kLaunchPolls);
}

absl::StatusOr<Progress> NcclCommunicator::Poll() {
  const std::lock_guard lock(handle_->mutex);
  PIPELOOM_RETURN_IF_ERROR(Error());
  absl::StatusOr<Progress> progress = api_->CommGetAsyncError(handle_->comm);
  if (!progress.ok()) return Fail(progress.status());
  settling_ = *progress == Progress::kInProgress;
  return progress;
}

absl::Status NcclCommunicator::Settle(Deadline deadline) {
  return Settle(deadline, kOtherPolls);
}

absl::Status NcclCommunicator::Settle(Deadline deadline, int eager_polls) {
  for (Backoff backoff(eager_polls);; backoff.Pause()) {
    PIPELOOM_ASSIGN_OR_RETURN(const Progress progress, Poll());
    if (progress == Progress::kDone) return absl::OkStatus();
    PIPELOOM_RETURN_IF_ERROR(CheckDeadline(deadline));
  }
}

absl::Status NcclCommunicator::Await(absl::FunctionRef<bool()> done,
                                     Deadline deadline) {
  for (Backoff backoff;; backoff.Pause()) {
    // In this order, since work also ends when it fails.
    const bool ended = done();
    PIPELOOM_RETURN_IF_ERROR(Poll().status());
    if (ended) return absl::OkStatus();
    PIPELOOM_RETURN_IF_ERROR(CheckDeadline(deadline));
  }
}

absl::Status NcclCommunicator::Close(Deadline deadline) {
  const c10::DeviceGuard guard(device_);
  PIPELOOM_RETURN_IF_ERROR(api_->CommFinalize(handle_->comm));
  PIPELOOM_RETURN_IF_ERROR(Settle(deadline));
  // Whatever it returns, the handle is gone.
  api_->CommDestroy(std::exchange(handle_->comm, nullptr)).IgnoreError();
  return absl::OkStatus();
}

absl::Status NcclCommunicator::Health() {
  // While the issuing thread is at NCCL, it sees any error itself.
  const std::unique_lock lock(handle_->mutex, std::try_to_lock);
  PIPELOOM_RETURN_IF_ERROR(Error());
  if (!lock.owns_lock() || settling_) return absl::OkStatus();
  const absl::Status status = api_->CommGetAsyncError(handle_->comm).status();
  return status.ok() ? status : Fail(status);
}

// ncclCommAbort waits for the device, where another communicator's kernel may
// be stuck that the caller means to abort next. So it gets a thread of its own.
void NcclCommunicator::Abort(std::vector<c10::Storage> in_flight) {
  aborter_.emplace(device_, [api = api_, handle = handle_, borrowed = borrowed_,
                             in_flight = std::move(in_flight)] {
    std::unique_lock lock(handle->mutex, std::defer_lock);
    // Only the abort itself gets a thread out of a blocking call.
    if (!lock.try_lock_until(std::chrono::system_clock::now() +
                             kAbortWait / 2) &&
        !borrowed) {
      lock.lock();
    }
    // From here on every call sees the error, and stays away from NCCL.
    if (lock.owns_lock()) lock.unlock();
    api->CommAbort(handle->comm).IgnoreError();
  });
  aborter_->EndsWithin(kAbortWait);
}

}  // namespace pipeloom::internal

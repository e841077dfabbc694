#include "executor/src/transports/nccl/nccl_communicator.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <utility>

#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

using Progress = NcclApi::Progress;
using std::chrono::microseconds;

// How long Abort() waits for NCCL, and how much longer the destructor does.
constexpr std::chrono::milliseconds kAbortPatience(500);
constexpr std::chrono::seconds kExitPatience(5);

// A launch takes microseconds and a start-up seconds, so polls yield at first
// and then sleep for longer and longer.
class Backoff {
 public:
  void Pause() {
    if (++polls_ <= 64) return std::this_thread::yield();
    std::this_thread::sleep_for(sleep_);
    sleep_ = std::min(sleep_ + sleep_ / 4, microseconds(1000));
  }

 private:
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

NcclCommunicator::~NcclCommunicator() {
  if (!aborter_.joinable()) return;
  if (aborted_.wait_for(kExitPatience) == std::future_status::ready) {
    aborter_.join();
  } else {
    aborter_.detach();
  }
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
  return Settle();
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
  for (Backoff backoff;; backoff.Pause()) {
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
  std::promise<void> done;
  aborted_ = done.get_future();
  aborter_ = std::thread(
      [api = api_, handle = handle_, device = device_, borrowed = borrowed_,
       in_flight = std::move(in_flight), done = std::move(done)]() mutable {
        std::unique_lock lock(handle->mutex, std::defer_lock);
        // Only the abort itself gets a thread out of a blocking call.
        if (!lock.try_lock_until(std::chrono::system_clock::now() +
                                 kAbortPatience / 2) &&
            !borrowed) {
          lock.lock();
        }
        // From here on every call sees the error, and stays away from NCCL.
        if (lock.owns_lock()) lock.unlock();
        // A device that has failed may refuse, and must be aborted all the
        // same.
        c10::OptionalDeviceGuard guard;
        Catching([&] {
          guard.reset_device(device);
          return absl::OkStatus();
        }).IgnoreError();
        api->CommAbort(handle->comm).IgnoreError();
        in_flight.clear();
        done.set_value();
      });
  aborted_.wait_for(kAbortPatience);
}

}  // namespace pipeloom::internal

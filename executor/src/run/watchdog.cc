#include "executor/src/run/watchdog.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "flight/cause.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"
#include "support/strings.h"

namespace pipeloom::internal {

using std::chrono::milliseconds;

std::string DescribePlace(const PlanStep& step) {
  switch (step.kind) {
    case StepKind::kPrepare:
    case StepKind::kAllReduce:
    case StepKind::kFinish:
      return "an all-reduce";
    case StepKind::kRecord:
    case StepKind::kWait:
      return ToString(step);
    default:
      break;
  }
  const Action& action = step.action;
  if (action.kind == ActionKind::kOverlap || IsSharding(action.kind))
    return ToString(action);
  return absl::StrFormat("%s (stage %d, microbatch %d)", ToString(action),
                         action.stage, action.microbatch);
}

Watchdog::Watchdog(Options options, Hooks& hooks)
    : options_(std::move(options)),
      hooks_(hooks),
      timeout_(options_.timeout),
      transports_(options_.transports),
      timer_([this] { Watch(&Watchdog::CheckProgress); }) {
  if (options_.transports[0]->device().is_cpu()) return;
  poller_ = std::thread([this] { Watch(&Watchdog::RetireFinished); });
}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  timer_.join();
  if (poller_.joinable()) poller_.join();
}

void Watchdog::Enter(bool first, const char* activity) {
  Reach(nullptr);
  const std::lock_guard lock(mutex_);
  activity_ = activity;
  first_ = first;
  if (tracked_.empty()) last_progress_ = Clock::now();
}

void Watchdog::Leave() {
  const std::lock_guard lock(mutex_);
  activity_.clear();
}

void Watchdog::SetActivity(std::string activity) {
  Reach(nullptr);
  const std::lock_guard lock(mutex_);
  activity_ = std::move(activity);
}

void Watchdog::Add(const std::shared_ptr<Transport>& transport) {
  std::unique_lock lock(mutex_);
  transports_.push_back(transport);
  const absl::Status failure = failure_;
  lock.unlock();
  if (!failure.ok()) transport->Abort(failure);
}

std::vector<std::shared_ptr<Transport>> Watchdog::transports() const {
  const std::lock_guard lock(mutex_);
  return transports_;
}

void Watchdog::Track(const c10::Stream& stream) {
  c10::Event event(stream.device_type());
  std::unique_lock lock(mutex_);
  if (!spare_events_.empty()) {
    event = std::move(spare_events_.back());
    spare_events_.pop_back();
  }
  // A full device queue blocks this call, and the watchdog must stay awake.
  lock.unlock();
  event.record(stream);
  lock.lock();
  if (tracked_.empty()) last_progress_ = Clock::now();
  tracked_.push_back(
      {std::move(event), place_.load(std::memory_order_relaxed), first_});
}

absl::Status Watchdog::AwaitDevice() {
  PollUntil([&] {
    if (failed()) return true;
    RetireFinished().IgnoreError();
    const std::lock_guard lock(mutex_);
    return tracked_.empty();
  });
  return Check();
}

absl::Status Watchdog::Check() {
  if (failed()) return status();
  for (const auto& transport : transports()) {
    if (absl::Status health = transport->Health(); !health.ok()) return health;
  }
  return absl::OkStatus();
}

void Watchdog::SetTimeout(milliseconds timeout) {
  const std::lock_guard lock(mutex_);
  timeout_ = timeout;
}

void Watchdog::Fail(const absl::Status& cause) {
  // Peers are told the reason too, so it must say whose it is. Word from a peer
  // does.
  const absl::Status reason =
      absl::IsAborted(cause) ||
              (flight::CausesOf(cause) & flight::kNamesRank) != 0
          ? cause
          : WithPlace(absl::StrCat("rank ", options_.rank), cause);
  {
    const std::lock_guard lock(mutex_);
    if (!failure_.ok()) return;
    failure_ = reason;
    failed_ = true;
  }
  hooks_.RunAbort(reason);
  {
    // One abort may wait for a kernel that only another can end.
    const std::vector<std::shared_ptr<Transport>> all = transports();
    std::vector<std::jthread> others;
    for (size_t index = 1; index < all.size(); ++index)
      others.emplace_back([&, index] { all[index]->Abort(reason); });
    all[0]->Abort(reason);
  }
  const std::lock_guard lock(mutex_);
  aborted_ = true;
  changed_.notify_all();
}

absl::Status Watchdog::FailAndWait(const absl::Status& reason) {
  Fail(reason);
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return aborted_; });
  return failure_;
}

absl::Status Watchdog::status() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

absl::Status Watchdog::RetireFinished() {
  const std::lock_guard polling(poll_mutex_);
  std::unique_lock lock(mutex_);
  while (!tracked_.empty()) {
    // Adding to a deque leaves its front where it is.
    c10::Event& event = tracked_.front().event;
    lock.unlock();
    const c10::DeviceGuard device(options_.transports[0]->device());
    if (!event.query()) break;
    lock.lock();
    spare_events_.push_back(std::move(event));
    tracked_.pop_front();
    last_progress_ = Clock::now();
  }
  return absl::OkStatus();
}

// While the device has work, only the device's progress counts: a host can go
// on enqueuing behind a kernel that never ends.
absl::Status Watchdog::CheckProgress() {
  // A peer's reason says more than our own timeout, so it goes first.
  PIPELOOM_RETURN_IF_ERROR(Check());
  const std::lock_guard lock(mutex_);
  const bool on_device = !tracked_.empty();
  if (!on_device) {
    const uint64_t progress = progress_.load(std::memory_order_relaxed);
    if (std::exchange(seen_progress_, progress) != progress ||
        activity_.empty())
      last_progress_ = Clock::now();
  }
  const bool first = on_device ? tracked_.front().first : first_;
  const milliseconds limit =
      first ? std::max(timeout_, options_.first_timeout) : timeout_;
  if (std::chrono::duration_cast<milliseconds>(Clock::now() - last_progress_) <
      limit)
    return absl::OkStatus();
  const PlanStep* place = on_device ? tracked_.front().place
                                    : place_.load(std::memory_order_relaxed);
  const std::string activity =
      activity_.empty() ? "the end of a step" : activity_;
  return flight::WithCause(
      absl::DeadlineExceededError(absl::StrFormat(
          "rank %d timed out: %s made no progress for %g s, at %s%s",
          options_.rank, on_device ? "its device" : "it",
          static_cast<double>(limit.count()) / 1000,
          place != nullptr ? DescribePlace(*place) : activity,
          options_.records.empty()
              ? ""
              : "; to see why, run: pipeloom diagnose " + options_.records)),
      flight::kNamesRank);
}

void Watchdog::Watch(absl::Status (Watchdog::*check)()) {
  options_.transports[0]->AdoptThread();
  std::unique_lock lock(mutex_);
  while (failure_.ok()) {
    const milliseconds tick =
        std::clamp(timeout_ / 10, milliseconds(2), milliseconds(100));
    if (changed_.wait_for(lock, tick, [&] { return stopping_; })) return;
    if (activity_.empty() && tracked_.empty()) continue;
    lock.unlock();
    const absl::Status status = Catching([&] { return (this->*check)(); });
    if (!status.ok()) return Fail(status);
    lock.lock();
  }
}

}  // namespace pipeloom::internal

#include "schedules/src/tuner/budget.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sched.h>
#endif

namespace pipeloom::tuner {
namespace {

constexpr double kLeastSeconds = 0.5;
constexpr int64_t kEndless = int64_t{1} << 52;
constexpr std::chrono::duration<double> kProgressInterval(0.2);

// A job scheduler often grants fewer cores than the machine has.
int UsableCores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0)
    return CPU_COUNT(&cores);
#endif
  return static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
}

}  // namespace

Budget::Budget(const TuneOptions& options)
    : options_(options),
      start_(std::chrono::steady_clock::now()),
      threads_(options.threads > 0 ? options.threads : UsableCores()),
      seconds_(options.seconds.value_or(
          options.iterations ? std::numeric_limits<double>::infinity()
                             : kDefaultSeconds)) {
  BeginPhase(1);
}

void Budget::BeginPhase(double share) {
  const double now = seconds_used();
  deadline_ = now + (share * (seconds_ - now));
  const int64_t iterations =
      std::min(kEndless, options_.iterations.value_or(kEndless));
  allowed_ = used_ + static_cast<int64_t>(share * (iterations - used_));
}

int Budget::lanes() const {
  if (!options_.iterations) return std::max(4, threads_);
  return 4 * std::clamp<int64_t>(*options_.iterations / 400'000, 1, 16);
}

double Budget::seconds_used() const {
  const auto now = std::chrono::steady_clock::now();
  return std::chrono::duration<double>(now - start_).count();
}

bool Budget::interrupted() const {
  return options_.interrupt != nullptr && options_.interrupt->load();
}

bool Budget::overdue() const {
  // As much again goes into checking and writing a result that large.
  return interrupted() ||
         seconds_used() > std::max(kLeastSeconds, seconds_ / 2);
}

void Budget::Report(int64_t iterations, double value) {
  reported_ += iterations;
  double best = best_;
  while (value < best && !best_.compare_exchange_weak(best, value)) {
  }
}

void Budget::ForEach(int count, const std::function<void(int)>& work) {
  std::atomic<int> next = 0;
  std::vector<std::future<void>> workers(std::min(count, threads_));
  for (std::future<void>& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      for (int index = next++; index < count; index = next++) work(index);
    });
  }
  for (std::future<void>& worker : workers) {
    for (bool done = false; !done;) {
      done = worker.wait_for(kProgressInterval) == std::future_status::ready;
      const double now = seconds_used();
      if (!options_.on_progress || now < next_progress_) continue;
      if (!std::isfinite(best_.load())) continue;
      next_progress_ = now + kProgressInterval.count();
      options_.on_progress({now, reported_, best_});
    }
    worker.get();
  }
}

}  // namespace pipeloom::tuner

// The time, iterations and threads that one call of the tuner may use.

#ifndef PIPELOOM_SCHEDULES_SRC_TUNER_BUDGET_H_
#define PIPELOOM_SCHEDULES_SRC_TUNER_BUDGET_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <limits>

#include "pipeloom/schedules/tune.h"

namespace pipeloom::tuner {

class Budget {
 public:
  // Starts the clock, with all of the budget in one phase. `options` must
  // outlive this.
  explicit Budget(const TuneOptions& options);

  const TuneOptions& options() const { return options_; }
  int threads() const { return threads_; }

  // From now on, only this share of what is left of the whole may be used.
  void BeginPhase(double share);
  int64_t iterations_used() const { return used_; }
  int64_t iterations_left() const { return allowed_ - used_; }
  void Spend(int64_t iterations) { used_ += iterations; }
  // How many searches to run side by side: a multiple of four, or else the
  // threads. With a number of iterations, the machine has no say in it.
  int lanes() const;

  // Any thread may call these.
  double seconds_used() const;
  double seconds_left() const { return deadline_ - seconds_used(); }
  bool interrupted() const;
  bool expired() const { return interrupted() || seconds_left() <= 0; }
  // Whether even the starting points, which most searches can afford, must be
  // cut short.
  bool overdue() const;
  // Adds to what the progress callback shows. It steers nothing.
  void Report(int64_t iterations, double value);

  // Calls `work` on 0 to count - 1, in parallel, and reports progress until all
  // calls have returned. An exception from either is thrown here after that.
  void ForEach(int count, const std::function<void(int)>& work);

 private:
  const TuneOptions& options_;
  std::chrono::steady_clock::time_point start_;
  int threads_;
  double seconds_;
  double deadline_ = 0;
  int64_t allowed_ = 0;
  int64_t used_ = 0;
  double next_progress_ = 0;
  std::atomic<int64_t> reported_ = 0;
  std::atomic<double> best_ = std::numeric_limits<double>::infinity();
};

}  // namespace pipeloom::tuner

#endif  // PIPELOOM_SCHEDULES_SRC_TUNER_BUDGET_H_

#include "schedules/src/tuner/offload_search.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <utility>

#include "pipeloom/ir/status_macros.h"
#include "schedules/src/tuner/offloader.h"
#include "schedules/src/tuner/tournament.h"

namespace pipeloom::tuner {
namespace {

// The memories between the real one and all that is of use.
constexpr int kLargerMemories = 3;

class OffloadSearch {
 public:
  OffloadSearch(const TuneOptions& options, const PlainSearch& search,
                const Schedule* start)
      : options_(options), search_(search), start_(start), budget_(options) {}

  absl::StatusOr<TuneResult> Run() {
    const double limit = options_.max_memory;
    absl::StatusOr<TuneResult> plain = Plain(limit, 0.3);
    if (!plain.ok() && !absl::IsResourceExhausted(plain.status())) return plain;
    if (plain.ok()) {
      best_ = *plain;
      // Copies must gain more than a prediction's error.
      to_beat_ = plain->value * (plain->costs.has_units ? 1 - kAsFast : 1);
    }
    PIPELOOM_ASSIGN_OR_RETURN(
        const TuneResult roomy,
        Plain(std::numeric_limits<double>::infinity(), 0.2));
    if (start_ != nullptr) Judge(WithoutMessages(*start_), roomy);
    BringDown(roomy);
    for (int step = 1; step <= kLargerMemories && limit > 0 &&
                       roomy.value < to_beat_ && !IsOver();
         ++step) {
      const double share = step / (kLargerMemories + 1.0);
      const absl::StatusOr<TuneResult> result =
          Plain(limit * std::pow(roomy.peak_memory / limit, share), 0.13);
      if (result.ok()) BringDown(*result);
    }
    if (!best_) {
      return smallest_ && smallest_->most_memory() < LeastMemory(plain.status())
                 ? Finalists(options_).WhyNone(*smallest_)
                 : plain.status();
    }
    best_->lower_bound = roomy.lower_bound;
    best_->iterations = iterations_;
    best_->named = roomy.named;
    for (TuneResult::Named& named : best_->named)
      named.fits = named.peak_memory <= limit * (1 + 2e-12);
    if (budget_.interrupted()) {
      best_->stop = TuneResult::Stop::kInterrupted;
    } else if (best_->stop == TuneResult::Stop::kBound &&
               best_->value > roomy.value) {
      best_->stop = TuneResult::Stop::kConverged;
    }
    return *std::move(best_);
  }

 private:
  bool IsOver() const { return best_ && budget_.expired(); }

  // Takes that share of the whole budget.
  absl::StatusOr<TuneResult> Plain(double memory, double share) {
    TuneOptions options = options_;
    options.offload = false;
    options.max_memory = memory;
    if (options.iterations) {
      options.iterations = static_cast<int64_t>(
          share * static_cast<double>(*options.iterations));
    }
    if (options.seconds || !options.iterations)
      options.seconds = share * options.seconds.value_or(kDefaultSeconds);
    options.on_progress = [&](const TuneProgress& progress) {
      if (!options_.on_progress) return;
      options_.on_progress(
          {budget_.seconds_used(), iterations_ + progress.iterations,
           memory == options_.max_memory ? progress.best : to_beat_});
    };
    absl::StatusOr<TuneResult> result = search_(options);
    if (result.ok()) iterations_ += result->iterations;
    return result;
  }

  // Tries the order of `found`, and the named ones on its stages.
  void BringDown(const TuneResult& found) {
    BringDown(found.schedule, found);
    if (start_ != nullptr) return;
    ForEachNamed(options_, SizeOf(found.schedule), found.costs,
                 [&](const Schedule& schedule, const Timeline&) {
                   if (IsAllCompute(schedule)) BringDown(schedule, found);
                   return !IsOver();
                 });
  }

  // Gives up speed step by step, until the order fits.
  void BringDown(const Schedule& order, const TuneResult& stages) {
    for (int waiting = MostWaitingWeights(order);; waiting -= 1 + waiting / 8) {
      const Schedule compute = LimitWaitingWeights(order, waiting);
      const absl::StatusOr<Timeline> timeline = Simulate(compute, stages.costs);
      if (!timeline.ok() || ValueOf(*timeline, options_.objective) >= to_beat_)
        return;
      const auto fits = [&](bool stalls) {
        return Judge(AddOffloads(compute, *timeline, stages.costs,
                                 {options_.max_memory, options_.max_host_memory,
                                  stalls}),
                     stages);
      };
      if (fits(false) || IsOver()) return;
      if (waiting > 0) continue;
      fits(true);
      return;
    }
  }

  // Returns whether `schedule` fits.
  bool Judge(Schedule schedule, const TuneResult& stages) {
    const absl::StatusOr<Timeline> timeline = Simulate(schedule, stages.costs);
    if (!timeline.ok() ||
        std::ranges::any_of(timeline->host_memory, [&](double held) {
          return held > options_.max_host_memory * (1 + 2e-12);
        }))
      return false;
    if (!smallest_ || timeline->most_memory() < smallest_->most_memory())
      smallest_ = *timeline;
    if (!Fits(*timeline, options_.max_memory)) return false;
    const double value = ValueOf(*timeline, options_.objective);
    if (value >= to_beat_) return true;
    best_ = stages;
    best_->schedule = std::move(schedule);
    best_->schedule.name = stages.schedule.name;
    best_->value = to_beat_ = value;
    best_->peak_memory = timeline->most_memory();
    best_->figures = *timeline;
    return true;
  }

  const TuneOptions& options_;
  const PlainSearch& search_;
  const Schedule* const start_;
  const Budget budget_;
  int64_t iterations_ = 0;
  std::optional<TuneResult> best_;
  double to_beat_ = std::numeric_limits<double>::infinity();
  std::optional<Figures> smallest_;
};

}  // namespace

absl::StatusOr<TuneResult> TuneOffloading(const TuneOptions& options,
                                          const PlainSearch& search,
                                          const Schedule* start) {
  return OffloadSearch(options, search, start).Run();
}

}  // namespace pipeloom::tuner

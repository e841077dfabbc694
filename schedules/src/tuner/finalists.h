// Whole schedules, judged by the simulator. The search does not know all that
// decides whether one fits or wins: pairs, whole backwards, and the buffers
// that an order needs.

#ifndef PIPELOOM_SCHEDULES_SRC_TUNER_FINALISTS_H_
#define PIPELOOM_SCHEDULES_SRC_TUNER_FINALISTS_H_

#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/schedules/tune.h"
#include "schedules/src/tuner/problem.h"

namespace pipeloom::tuner {

// Predicted steps that differ by less than this share are as good as equal.
inline constexpr double kAsFast = 0.005;

inline double ValueOf(const Figures& figures, Objective objective) {
  return objective == Objective::kStep ? figures.step : figures.span;
}

inline bool Fits(const Figures& figures, double max_memory) {
  return figures.most_memory() <= max_memory * (1 + 2e-12);
}

// What a schedule's stages are made of.
struct Stages {
  Costs costs;
  LayerSplit split;
};

struct Finalist {
  Schedule schedule;
  Stages stages;
  Figures figures;
};

// The schedule of an order, with each I and W joined that can be.
absl::StatusOr<Finalist> MakeFinalist(const Problem& problem,
                                      const Order& order, const Stages& stages);

class Finalists {
 public:
  // `options` must outlive this.
  explicit Finalists(const TuneOptions& options) : options_(options) {}

  // Keeps a copy if it fits and could win.
  void Consider(const Schedule& schedule, const Stages& stages,
                const Figures& figures);

  bool empty() const { return kept_.empty(); }
  // The longest objective that could still win.
  double slowest_winner() const;
  // The fastest. With units, the smallest of those within kAsFast of that.
  // There must be one.
  const Finalist& winner() const;

  // ResourceExhausted, from the `figures` of the smallest schedule of all.
  absl::Status WhyNone(const Figures& figures) const;

 private:
  double Value(const Figures& figures) const {
    return ValueOf(figures, options_.objective);
  }

  const TuneOptions& options_;
  std::vector<Finalist> kept_;
};

// The memory that an error of WhyNone() names.
double LeastMemory(const absl::Status& why_none);

}  // namespace pipeloom::tuner

#endif  // PIPELOOM_SCHEDULES_SRC_TUNER_FINALISTS_H_

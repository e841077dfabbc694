// Builds an order by playing the step through, each rank choosing among the
// work that is ready by a rule with a few parameters.

#ifndef PIPELOOM_SCHEDULES_SRC_TUNER_LIST_SCHEDULER_H_
#define PIPELOOM_SCHEDULES_SRC_TUNER_LIST_SCHEDULER_H_

#include <optional>

#include "schedules/src/tuner/problem.h"
#include "schedules/src/tuner/random.h"

namespace pipeloom::tuner {

struct Rule {
  static Rule Draw(Random& random);
  // A copy with a few parameters changed.
  Rule Varied(Random& random) const;

  // Work is due when its microbatch would reach it, if microbatches entered at
  // the busiest rank's pace and travelled this many times slower than they can.
  // Small values favour backwards, and large ones forwards.
  double stretch = 2;
  // A stage may hold this many times its share of microbatches, and this many
  // more. Shares follow round trips, and together fill the fullest rank.
  double share = 1;
  double extra = 1;
  // A W fills a known gap only if that is at least this fraction of the W.
  double gap = 0.5;
  // How much of a job may run past the first microbatch's next arrival.
  double overrun = 0;
  // Whether a forward that is due, but short of memory, has a W run for it
  // before other ready work.
  bool make_room = true;
};

// The order fits in memory. There always is one if SerialOrder() fits and each
// stage's W frees what its F and I took, unless transient memory is in the way.
std::optional<Candidate> ListSchedule(const Problem& problem, const Rule& rule);

}  // namespace pipeloom::tuner

#endif  // PIPELOOM_SCHEDULES_SRC_TUNER_LIST_SCHEDULER_H_

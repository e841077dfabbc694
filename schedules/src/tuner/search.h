// Shares the tuner's budget among problems, starting points and temperatures.

#ifndef PIPELOOM_SCHEDULES_SRC_TUNER_SEARCH_H_
#define PIPELOOM_SCHEDULES_SRC_TUNER_SEARCH_H_

#include <vector>

#include "pipeloom/schedules/tune.h"
#include "schedules/src/tuner/budget.h"
#include "schedules/src/tuner/problem.h"

namespace pipeloom::tuner {

// One placement, with one set of stage costs.
struct Entrant {
  Problem problem;
  // The best order known that fits.
  Candidate best;
};

// Improves the entrants' orders, and returns why it stopped.
//
// It works in rounds, each twice as long as the last, so that it has a good
// answer whenever it is stopped. The first round is list scheduling and the
// others are annealing. After each, the slower half of the entrants drop out,
// as does any whose bound shows that it cannot win. There must be at least one.
TuneResult::Stop Search(std::vector<Entrant>& entrants, Budget& budget);

}  // namespace pipeloom::tuner

#endif  // PIPELOOM_SCHEDULES_SRC_TUNER_SEARCH_H_

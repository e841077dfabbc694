// Proved lower bounds.

#ifndef PIPELOOM_SCHEDULES_SRC_TUNER_BOUND_H_
#define PIPELOOM_SCHEDULES_SRC_TUNER_BOUND_H_

#include <vector>

#include "schedules/src/tuner/problem.h"

namespace pipeloom::tuner {

// No schedule with the problem's placement that fits its memory limit has a
// smaller objective, whatever its order and wherever it splits the backward.
// Takes time that does not depend on the number of microbatches.
double LowerBound(const Problem& problem);

// What each rank proves alone. LowerBound() is the largest.
std::vector<double> RankBounds(const Problem& problem);

}  // namespace pipeloom::tuner

#endif  // PIPELOOM_SCHEDULES_SRC_TUNER_BOUND_H_

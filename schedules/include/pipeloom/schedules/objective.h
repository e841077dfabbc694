// What the tuner shortens.

#ifndef PIPELOOM_SCHEDULES_OBJECTIVE_H_
#define PIPELOOM_SCHEDULES_OBJECTIVE_H_

namespace pipeloom {

// Timeline, in ir/simulator.h, defines both.
enum class Objective {
  kStep,  // right when ranks meet after each step, as for gradient clipping
  kSpan,  // right when a rank may begin its next step without the others
};

}  // namespace pipeloom

#endif  // PIPELOOM_SCHEDULES_OBJECTIVE_H_

// The tuner's view of a pipeline: a job shop with a memory limit.
//
// Two things are fixed without loss. Every backward is split, since an I that
// is followed at once by its W is never slower than a B. And each stage takes
// its microbatches in order, since they are all alike.

#ifndef PIPELOOM_SCHEDULES_SRC_TUNER_PROBLEM_H_
#define PIPELOOM_SCHEDULES_SRC_TUNER_PROBLEM_H_

#include <limits>
#include <vector>

#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/memory.h"
#include "pipeloom/ir/schedule.h"
#include "pipeloom/schedules/objective.h"

namespace pipeloom::tuner {

// A "job" is the F, I or W of one stage, run once for each microbatch.
constexpr int ForwardJob(int stage) { return 3 * stage; }
constexpr int InputJob(int stage) { return (3 * stage) + 1; }
constexpr int WeightJob(int stage) { return (3 * stage) + 2; }
constexpr int StageOf(int job) { return job / 3; }
constexpr ActionKind KindOf(int job) {
  return static_cast<ActionKind>(job % 3);
}

struct Job {
  int rank = 0;
  double time = 0;
  double memory = 0;
  // The job whose result it needs, if any, and how long that takes to arrive.
  int needs = kNone;
  double delay = 0;
  // The earliest that it can start, for the first microbatch.
  double earliest = 0;
  // What it takes while it runs, above the higher of the levels around it.
  double transient = 0;
};

// For each rank, its jobs in order. A job's k-th mention is microbatch k.
using Order = std::vector<std::vector<int>>;

// An order and its objective, or none.
struct Candidate {
  Order order;
  double value = std::numeric_limits<double>::infinity();
};

struct Problem {
  // Every rank must hold a stage, and `costs` must have passed CheckCosts().
  // Each rank keeps room for `buffers` messages.
  Problem(std::vector<int> placement, int microbatches, const Costs& costs,
          double max_memory, Objective objective, int buffers = kLeastBuffers);

  int num_ranks() const { return static_cast<int>(stages.size()); }
  int num_stages() const { return static_cast<int>(placement.size()); }
  int num_jobs() const { return static_cast<int>(jobs.size()); }

  // What is taken off a rank's end to give its value under the objective.
  double Origin(int rank) const;

  Costs costs;
  std::vector<int> placement;
  // The stages of each rank, in ascending order.
  std::vector<std::vector<int>> stages;
  std::vector<Job> jobs;
  int microbatches;
  std::vector<MemoryParts> at_rest;
  // What the limit leaves each rank for its jobs, plus a hair for rounding.
  std::vector<double> room;
  // The time from each rank's last job to the end of its objective.
  std::vector<double> updates;
  Objective objective;
  double mean_time = 0;
};

// One microbatch at a time: slow, but it needs the least memory.
Order SerialOrder(const Problem& problem);

// What each rank holds at most in SerialOrder(), with its backwards split or
// whole.
std::vector<double> SerialPeaks(const Problem& problem, bool whole = false);

// The most memory that each rank holds.
std::vector<double> Peaks(const Problem& problem, const Order& order);

// How far `peaks` are over the limits, in all. Zero if they fit.
double Excess(const Problem& problem, const std::vector<double>& peaks);

// The same problem, with its forwards as much shorter as pairs could hide. Its
// bound holds for schedules that have pairs.
Problem WithPairsHidden(const Problem& problem, double max_memory);

// `schedule` must be a valid chain.
Order ToOrder(const Schedule& schedule);
Schedule ToSchedule(const Problem& problem, const Order& order);

}  // namespace pipeloom::tuner

#endif  // PIPELOOM_SCHEDULES_SRC_TUNER_PROBLEM_H_

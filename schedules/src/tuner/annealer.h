// Simulated annealing on the ranks' orders, at constant cost per move.
//
// A sweep replays the step in time order, then the next replays it backwards,
// and so on. At each action, the longest path from the sweep's origin is known
// from this sweep and the longest path to the far end from the one before. So
// the effect of pulling a later action ahead of it can be read off at once, and
// a sweep tries a move at every action for the price of one simulation.
//
// A move is judged by the longest path through it, even where that is not the
// longest of all. Pipelines have many critical paths at once, so the step
// itself seldom shows what a single move has gained.

#ifndef PIPELOOM_SCHEDULES_SRC_TUNER_ANNEALER_H_
#define PIPELOOM_SCHEDULES_SRC_TUNER_ANNEALER_H_

#include <array>
#include <cstdint>
#include <vector>

#include "schedules/src/tuner/problem.h"
#include "schedules/src/tuner/random.h"

namespace pipeloom::tuner {

class Annealer {
 public:
  // `order` must be valid and fit in memory. Every later one does too.
  Annealer(const Problem& problem, const Order& order, uint64_t seed);

  // Sweeps once, and returns the objective of the order that results. A move
  // that lengthens the longest path through it by `temperature` mean job times
  // is taken once in e tries.
  double Sweep(double temperature);

  double value() const { return value_; }
  Order order() const;

 private:
  // One run of a job. `id` indexes the tables of path lengths.
  struct Task {
    int job;
    int id;
  };

  // A job as one direction of time sees it.
  struct Link {
    double time = 0;
    double memory = 0;
    // How far it rises above the level before it.
    double rise = 0;
    // The job on another rank that comes before it: what to add to an id to get
    // that task's, and the delay. With none, it points at a block of zeros.
    int remote = 0;
    int remote_rank = 0;
    int remote_offset = 0;
    double delay = 0;
    // Jobs on its own rank that come before it.
    std::array<int, 2> local = {kNone, kNone};
  };

  struct Direction {
    std::vector<Link> links;
    // For each task, the longest path from the origin to its end.
    std::vector<double> path;
    // For each rank, its clock and its memory at the origin.
    std::vector<double> clock;
    std::vector<double> memory;
  };

  // A rank, part way through a sweep.
  struct Cursor {
    Task* next;
    int left;
    double clock;
    double memory;
  };

  template <int kStep>
  double Replay(bool move);
  template <int kStep>
  void TryMove(const Cursor& cursor, int rank);
  template <int kStep>
  bool HasInput(const Task& task) const;
  void Wake(int rank) { awake_[rank / 64] |= uint64_t{1} << (rank % 64); }
  // From `rank` on, or a number past the last.
  int NextAwake(int rank) const;

  const Problem& problem_;
  Random random_;
  std::vector<std::vector<Task>> rows_;
  // Forwards in time, then backwards.
  std::array<Direction, 2> directions_;
  std::vector<Cursor> cursors_;
  // A bit for each rank, which is off while it is known to lack an input.
  std::vector<uint64_t> awake_;
  // For each job, the id of the next task that this sweep will reach.
  std::vector<int> reached_;
  bool forwards_ = true;
  double shift_ = 0;
  double value_ = 0;
  double temperature_ = 0;
};

}  // namespace pipeloom::tuner

#endif  // PIPELOOM_SCHEDULES_SRC_TUNER_ANNEALER_H_

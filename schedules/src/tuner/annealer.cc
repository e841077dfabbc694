#include "schedules/src/tuner/annealer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace pipeloom::tuner {
namespace {

// The most tasks that one move reorders.
constexpr int kWindow = 8;

// Evenly spaced quantiles of the exponential distribution.
const std::array<float, 1024>& Exponentials() {
  static const auto table = [] {
    std::array<float, 1024> values{};
    for (int i = 0; i < values.size(); ++i) {
      values[i] = static_cast<float>(-std::log((i + 0.5) / values.size()));
    }
    return values;
  }();
  return table;
}

}  // namespace

Annealer::Annealer(const Problem& problem, const Order& order, uint64_t seed)
    : problem_(problem),
      random_(seed),
      cursors_(problem.num_ranks()),
      awake_(problem.num_ranks() / 64 + 1),
      reached_(problem.num_jobs() + 1) {
  const int m = problem.microbatches;
  const int none = problem.num_jobs();
  auto& [forwards, backwards] = directions_;
  for (Direction& direction : directions_) {
    const double sign = &direction == &forwards ? 1 : -1;
    direction.path.resize((none + 1) * m);
    direction.clock.resize(problem.num_ranks());
    direction.memory.resize(problem.num_ranks());
    for (int j = 0; j < none; ++j) {
      direction.links.push_back(
          {.time = problem.jobs[j].time,
           .memory = sign * problem.jobs[j].memory,
           .rise = std::max(0.0, sign * problem.jobs[j].memory) +
                   problem.jobs[j].transient,
           .remote = none,
           .remote_rank = problem.jobs[j].rank,
           .remote_offset = (none - j) * m});
    }
  }
  const auto connect = [&](Direction& direction, int from, int to,
                           double delay) {
    Link& link = direction.links[to];
    if (problem.jobs[from].rank == problem.jobs[to].rank) {
      link.local[link.local[0] == kNone ? 0 : 1] = from;
    } else {
      link.remote = from;
      link.remote_rank = problem.jobs[from].rank;
      link.remote_offset = (from - to) * m;
      link.delay = delay;
    }
  };
  for (int j = 0; j < none; ++j) {
    const Job& job = problem.jobs[j];
    backwards.memory[job.rank] += m * job.memory;
    if (job.needs == kNone) continue;
    connect(forwards, job.needs, j, job.delay);
    connect(backwards, j, job.needs, job.delay);
  }
  // The span is the step of a pipeline in which ranks that begin early must
  // also finish early.
  for (int rank = 0; rank < problem.num_ranks(); ++rank) {
    shift_ = std::max(shift_, problem.Origin(rank));
  }
  std::vector<int> done(none);
  for (int rank = 0; rank < problem.num_ranks(); ++rank) {
    backwards.clock[rank] = shift_ - problem.Origin(rank);
    std::vector<Task>& row = rows_.emplace_back();
    row.reserve(order[rank].size());
    for (int job : order[rank]) row.push_back({job, (job * m) + done[job]++});
  }
  Replay<-1>(/*move=*/false);
  value_ = Replay<1>(/*move=*/false);
  forwards_ = false;
}

double Annealer::Sweep(double temperature) {
  temperature_ = temperature * problem_.mean_time;
  value_ = forwards_ ? Replay<1>(/*move=*/true) : Replay<-1>(/*move=*/true);
  forwards_ = !forwards_;
  return value_;
}

Order Annealer::order() const {
  Order order;
  for (const std::vector<Task>& tasks : rows_) {
    std::vector<int>& row = order.emplace_back();
    row.reserve(tasks.size());
    for (const Task& task : tasks) row.push_back(task.job);
  }
  return order;
}

inline int Annealer::NextAwake(int rank) const {
  int word = rank / 64;
  uint64_t bits = awake_[word] & (~uint64_t{0} << (rank % 64));
  while (bits == 0 && word + 1 < awake_.size()) bits = awake_[++word];
  return (64 * word) + std::countr_zero(bits);
}

template <int kStep>
bool Annealer::HasInput(const Task& task) const {
  const Link& link = directions_[kStep < 0].links[task.job];
  return kStep * (reached_[link.remote] - task.id - link.remote_offset) > 0;
}

template <int kStep>
double Annealer::Replay(bool move) {
  Direction& near = directions_[kStep < 0];
  const Direction& far = directions_[kStep > 0];
  const int m = problem_.microbatches;
  for (int job = 0; job < reached_.size(); ++job) {
    reached_[job] = (job * m) + (kStep > 0 ? 0 : m - 1);
  }
  reached_.back() += kStep * m;
  int64_t left = 0;
  for (int rank = 0; rank < rows_.size(); ++rank) {
    std::vector<Task>& row = rows_[rank];
    cursors_[rank] = {kStep > 0 ? &row.front() : &row.back(),
                      static_cast<int>(row.size()), near.clock[rank],
                      near.memory[rank]};
    left += cursors_[rank].left;
    Wake(rank);
  }
  const auto end_of = [&](const Cursor& cursor) {
    const Link& link = near.links[cursor.next->job];
    const double input = near.path[cursor.next->id + link.remote_offset];
    return std::max(cursor.clock, input + link.delay) + link.time;
  };

  // Ranks advance together, a slice of time each, so that a move sees the
  // inputs that arrive while the action it displaces would run.
  const double slice = problem_.mean_time * random_.Between(0.5, 1.5);
  for (double horizon = 0; left > 0;) {
    const int64_t left_before = left;
    double soonest = std::numeric_limits<double>::infinity();
    for (int rank = NextAwake(0); rank < cursors_.size();
         rank = NextAwake(rank + 1)) {
      Cursor& cursor = cursors_[rank];
      while (true) {
        if (cursor.left == 0 || !HasInput<kStep>(*cursor.next)) {
          awake_[rank / 64] &= ~(uint64_t{1} << (rank % 64));
          break;
        }
        if (const double end = end_of(cursor); end > horizon) {
          soonest = std::min(soonest, end);
          break;
        }
        if (move) TryMove<kStep>(cursor, rank);
        const Task task = *cursor.next;
        near.path[task.id] = cursor.clock = end_of(cursor);
        cursor.memory += near.links[task.job].memory;
        reached_[task.job] += kStep;
        Wake(far.links[task.job].remote_rank);
        --left;
        if (--cursor.left > 0) cursor.next += kStep;
      }
    }
    horizon = left == left_before ? soonest : horizon + slice;
  }
  double longest = 0;
  for (int rank = 0; rank < cursors_.size(); ++rank) {
    longest = std::max(longest, cursors_[rank].clock + far.clock[rank]);
  }
  return longest - shift_;
}

template <int kStep>
void Annealer::TryMove(const Cursor& cursor, int rank) {
  const Direction& near = directions_[kStep < 0];
  Direction& far = directions_[kStep > 0];
  const auto at = [&](int i) -> Task& { return cursor.next[kStep * i]; };
  const uint64_t bits = random_.Bits();

  // Choose a task to pull ahead: the next one half of the time, the one after a
  // quarter of the time, and so on.
  const int last = 1 + std::countr_zero(bits | (1 << (kWindow - 2)));
  if (last >= cursor.left || !HasInput<kStep>(at(last))) return;

  // With it go the tasks that it needs, and now and then one that it does not.
  // A task that takes memory may also bring some that free it.
  const auto needs = [&](const Task& task, const Task& other) {
    const auto [first, second] = near.links[task.job].local;
    return other.job == task.job ||
           ((other.job == first || other.job == second) &&
            other.id - task.id ==
                (other.job - task.job) * problem_.microbatches);
  };
  unsigned pulled =
      (1U << last) | ((bits >> 8) & (bits >> 16) & ((1U << last) - 2));
  double level = cursor.memory + near.links[at(last).job].rise;
  for (int i = 1; i < last && level > problem_.room[rank]; ++i) {
    const double change = near.links[at(i).job].memory;
    if (change >= 0) continue;
    pulled |= 1U << i;
    level += change;
  }
  for (int i = last; i > 0; --i) {
    if ((pulled >> i & 1) == 0) continue;
    if (needs(at(i), at(0)) || !HasInput<kStep>(at(i))) return;
    for (int j = 1; j < i; ++j) {
      if (needs(at(i), at(j))) pulled |= 1U << j;
    }
  }
  std::array<Task, kWindow> moved;  // NOLINT: filled as far as it is read
  int count = 0;
  for (const unsigned wanted : {1U, 0U}) {
    for (int i = 0; i <= last; ++i) {
      if ((pulled >> i & 1) == wanted) moved[count++] = at(i);
    }
  }
  level = cursor.memory;
  for (int i = 0; i <= last; ++i) {
    const Link& link = near.links[moved[i].job];
    if (level + link.rise > problem_.room[rank]) return;
    level += link.memory;
  }

  // The longest path through the window, before and after. For an input that
  // this sweep has not reached, its time in the last such sweep stands in.
  const double rest =
      last + 1 < cursor.left ? far.path[at(last + 1).id] : far.clock[rank];
  const auto onward = [&](const Task& task) {
    const Link& link = far.links[task.job];
    return far.path[task.id + link.remote_offset] + link.delay;
  };
  const auto longest = [&](const Task* tasks, int step) {
    double clock = cursor.clock;
    double length = 0;
    for (int i = 0; i <= last; ++i) {
      const Task& task = tasks[i * step];
      const Link& link = near.links[task.job];
      const double input = near.path[task.id + link.remote_offset];
      clock = std::max(clock, input + link.delay) + link.time;
      length = std::max(length, clock + onward(task));
    }
    return std::max(length, clock + rest);
  };
  const double allowance = temperature_ * Exponentials()[bits >> 54];
  if (longest(moved.data(), 1) > longest(cursor.next, kStep) + allowance)
    return;

  double path = rest;
  for (int i = last; i >= 0; --i) {
    at(i) = moved[i];
    path = std::max(path, onward(moved[i])) + far.links[moved[i].job].time;
    far.path[moved[i].id] = path;
  }
}

}  // namespace pipeloom::tuner

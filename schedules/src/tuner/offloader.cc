#include "schedules/src/tuner/offloader.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <map>
#include <queue>
#include <span>
#include <utility>
#include <vector>

#include "pipeloom/ir/copies.h"
#include "pipeloom/ir/memory.h"

namespace pipeloom::tuner {
namespace {

// What one forward saves. Places are indices in the row.
struct Life {
  int stage, microbatch;
  int forward, backward;
  double size, copy;
  // With the link to itself, it would be away from this compute up to that one.
  int leaves, returns;
};

struct TimedRow {
  void Add(const Action& action, double start, double end) {
    actions.push_back(action);
    times.push_back({start, end});
  }

  std::vector<Action> actions;
  std::vector<Interval> times;
};

// Orders the copies of `lives` on the rank's one link: each OFFLOAD as soon,
// and each RELOAD as late, as the RELOADs' deadlines allow.
class LinkPlanner {
 public:
  LinkPlanner(std::vector<Life> lives, const std::vector<Interval>& times,
              bool stalls)
      : lives_(std::move(lives)),
        latest_(lives_.size(), std::numeric_limits<double>::infinity()),
        is_away_(lives_.size()) {
    std::ranges::sort(lives_, {}, &Life::backward);
    double next = std::numeric_limits<double>::infinity();
    for (size_t i = lives_.size(); i-- > 0;) {
      by_forward_[lives_[i].forward] = i;
      next = std::min(next, times[lives_[i].backward].start) - lives_[i].copy;
      if (!stalls) latest_[i] = next;
    }
  }

  TimedRow Run(const std::vector<Action>& row,
               const std::vector<Interval>& times) && {
    double clock = 0;
    for (int index = 0; index < row.size(); ++index) {
      const double length = times[index].end - times[index].start;
      double start = std::max(times[index].start, clock);
      link_ = std::max(link_, clock);
      while (IssueCopy(index, start + length)) {
      }
      start = std::max(start, reloaded_[index]);
      clock = start == times[index].start ? times[index].end : start + length;
      out_.Add(row[index], start, clock);
      if (const auto found = by_forward_.find(index);
          found != by_forward_.end())
        waiting_.push_back(found->second);
    }
    return std::move(out_);
  }

 private:
  // Before the compute at `index`, which ends at `next_chance`.
  bool IssueCopy(int index, double next_chance) {
    // One whose RELOAD was due before it could leave stays.
    std::erase_if(waiting_, [&](size_t each) { return each < next_reload_; });
    const double otherwise =
        waiting_.empty() ? next_chance : link_ + lives_[waiting_[0]].copy;
    if (next_reload_ < lives_.size() &&
        (lives_[next_reload_].backward == index ||
         latest_[next_reload_] < otherwise * (1 - 1e-12))) {
      const Life& life = lives_[next_reload_];
      if (is_away_[next_reload_++]) {
        Add(Action::Reload(life.stage, life.microbatch), life.copy);
        reloaded_[life.backward] = link_;
      }
      return true;
    }
    if (waiting_.empty() || link_ > next_chance) return false;
    const Life& life = lives_[waiting_[0]];
    Add(Action::Offload(life.stage, life.microbatch), life.copy);
    is_away_[waiting_[0]] = true;
    waiting_.pop_front();
    return true;
  }

  void Add(const Action& copy, double length) {
    out_.Add(copy, link_, link_ + length);
    link_ += length;
  }

  // By their backwards, each with the latest start of its RELOAD.
  std::vector<Life> lives_;
  std::vector<double> latest_;
  std::vector<bool> is_away_;
  std::map<int, size_t> by_forward_;
  std::deque<size_t> waiting_;
  size_t next_reload_ = 0;
  // By the index of a backward, when its RELOAD ends.
  std::map<int, double> reloaded_;
  double link_ = 0;
  TimedRow out_;
};

class RankOffloader {
 public:
  RankOffloader(const std::vector<Action>& row,
                const std::vector<Interval>& times, const Costs& costs,
                double resident, const OffloadTerms& terms)
      : row_(row),
        times_(times),
        costs_(costs),
        resident_(resident),
        terms_(terms) {
    std::map<std::pair<int, int>, int> forwards;
    double level = resident;
    for (int index = 0; index < row.size(); ++index) {
      tops_.push_back(ApplyMemory(row[index], costs, level));
      ForEachPart(row[index], [&](const Action& part) {
        const std::pair key(part.stage, part.microbatch);
        if (part.kind == ActionKind::kForward) {
          forwards[key] = index;
        } else if (part.kind != ActionKind::kBackwardWeight) {
          AddLife(part, forwards.at(key), index);
        }
      });
    }
    std::ranges::stable_sort(lives_, {}, &Life::leaves);
  }

  std::vector<Action> Run() const {
    constexpr int kTries = 8;
    std::vector<Action> best = row_;
    double least = std::ranges::max(tops_), room = terms_.max_memory;
    const double limit = terms_.max_memory * (1 + 1e-12);
    // Copies that queue are away for less long than Choose() hopes.
    for (int tried = 1; tried <= kTries && least > limit; ++tried) {
      TimedRow row =
          LinkPlanner(Choose(tried < kTries ? room : 0), times_, terms_.stalls)
              .Run(row_, times_);
      MemoryWalk walk(row.actions, row.times, costs_, resident_);
      double peak = 0;
      for (int index = 0; index < row.actions.size(); ++index)
        peak = std::max(peak, walk.Pass(index));
      room -= peak - terms_.max_memory;
      if (peak >= least) continue;
      least = peak;
      best = std::move(row.actions);
    }
    return best;
  }

 private:
  void AddLife(const Action& part, int forward, int backward) {
    Life life = {part.stage,
                 part.microbatch,
                 forward,
                 backward,
                 costs_.memory_forward[part.stage],
                 costs_.offload[part.stage],
                 forward + 1,
                 backward};
    while (life.leaves < backward &&
           times_[life.leaves].start < times_[forward].end + life.copy)
      ++life.leaves;
    while (!terms_.stalls && life.returns > life.leaves &&
           times_[life.returns - 1].end + life.copy > times_[backward].start)
      --life.returns;
    if (life.size > 0 && life.leaves < life.returns) lives_.push_back(life);
  }

  // Wherever the rank would hold more than `room`, takes those that are needed
  // last.
  std::vector<Life> Choose(double room) const {
    std::vector<Life> chosen;
    std::priority_queue<std::pair<int, size_t>> present;
    std::vector<double> returning(row_.size()), on_host(row_.size());
    double away = 0;
    size_t next = 0;
    for (int index = 0; index < row_.size(); ++index) {
      away -= returning[index];
      for (; next < lives_.size() && lives_[next].leaves <= index; ++next)
        present.emplace(lives_[next].returns, next);
      while (tops_[index] - away > room && !present.empty() &&
             present.top().first > index) {
        const Life& life = lives_[present.top().second];
        present.pop();
        const auto stay = std::span(on_host).subspan(
            life.forward + 1, life.returns - life.forward);
        if (std::ranges::max(stay) + life.size > terms_.max_host_memory)
          continue;
        for (double& held : stay) held += life.size;
        away += life.size;
        returning[life.returns] += life.size;
        chosen.push_back(life);
      }
    }
    return chosen;
  }

  const std::vector<Action>& row_;
  const std::vector<Interval>& times_;
  const Costs& costs_;
  const double resident_;
  const OffloadTerms& terms_;
  // The highest level during each action, if nothing is offloaded.
  std::vector<double> tops_;
  // Those that outlast a round trip.
  std::vector<Life> lives_;
};

}  // namespace

Schedule AddOffloads(const Schedule& compute, const Timeline& timeline,
                     const Costs& costs, const OffloadTerms& terms) {
  Schedule schedule = compute;
  for (int rank = 0; rank < compute.num_ranks(); ++rank) {
    schedule.rows[rank] =
        RankOffloader(compute.rows[rank], timeline.rows[rank], costs,
                      timeline.parts[rank].resident(), terms)
            .Run();
  }
  return schedule;
}

Schedule LimitWaitingWeights(Schedule compute, int most) {
  for (std::vector<Action>& row : compute.rows) {
    std::deque<Action> waiting;
    for (const Action& action : std::exchange(row, {})) {
      if (action.kind == ActionKind::kBackwardWeight &&
          std::erase(waiting, action) == 0)
        continue;
      row.push_back(action);
      ForEachPart(action, [&](const Action& part) {
        if (part.kind == ActionKind::kBackwardInput)
          waiting.push_back(Action::W(part.stage, part.microbatch));
      });
      if (waiting.size() <= most) continue;
      row.push_back(waiting.front());
      waiting.pop_front();
    }
  }
  return compute;
}

int MostWaitingWeights(const Schedule& compute) {
  int most = 0, waiting = 0;
  for (const std::vector<Action>& row : compute.rows) {
    for (const Action& action : row) {
      ForEachPart(action, [&](const Action& part) {
        waiting += part.kind == ActionKind::kBackwardInput;
        waiting -= part.kind == ActionKind::kBackwardWeight;
        most = std::max(most, waiting);
      });
    }
  }
  return most;
}

}  // namespace pipeloom::tuner

#include "schedules/src/tuner/list_scheduler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <queue>
#include <utility>
#include <vector>

namespace pipeloom::tuner {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

class ListScheduler {
 public:
  ListScheduler(const Problem& problem, const Rule& rule)
      : problem_(problem),
        jobs_(problem.jobs),
        rule_(rule),
        ranks_(problem.num_ranks()),
        order_(problem.num_ranks()),
        done_(problem.num_jobs()),
        ends_(problem.num_jobs() * problem.microbatches),
        caps_(problem.num_stages()) {
    // The most microbatches in unit time that every rank has room for.
    double pace = kNever;
    for (int rank = 0; rank < problem.num_ranks(); ++rank) {
      double work = 0;
      double memory_time = 0;
      for (int s : problem.stages[rank]) {
        for (int j = ForwardJob(s); j <= WeightJob(s); ++j) {
          work += jobs_[j].time;
          if (jobs_[j].memory <= 0)
            ranks_[rank].to_free =
                std::max(ranks_[rank].to_free, jobs_[j].transient);
        }
        memory_time += jobs_[ForwardJob(s)].memory * Trip(s);
      }
      period_ = std::max(period_, work);
      if (memory_time > 0)
        pace = std::min(pace, problem.room[rank] / memory_time);
    }
    for (int s = 0; s < problem.num_stages(); ++s) {
      const double share = pace * Trip(s);
      caps_[s] =
          share > 0 ? std::max(1.0, (rule.share * share) + rule.extra) : kNever;
    }
  }

  std::optional<Candidate> Run() && {
    Wake(problem_.placement[0], 0);
    while (!events_.empty()) {
      const auto [now, rank] = events_.top();
      events_.pop();
      if (now != ranks_[rank].wakes) continue;
      ranks_[rank].wakes = kNever;
      Decide(rank, now);
    }
    if (std::ranges::min(done_) < problem_.microbatches) return std::nullopt;
    double value = 0;
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      value = std::max(value, ranks_[rank].clock - problem_.Origin(rank));
    }
    return Candidate{std::move(order_), value};
  }

 private:
  struct Rank {
    // When its last job ends if each starts as early as it can, which is what
    // the simulator will find; the rule may have made it wait longer.
    double clock = 0;
    double memory = 0;
    double wakes = kNever;
    // The room that any job needs which frees memory.
    double to_free = 0;
  };

  double Trip(int stage) const {
    return jobs_[WeightJob(stage)].earliest - jobs_[ForwardJob(stage)].earliest;
  }

  // When the input of the job's next run arrives, as far as is known.
  double Arrival(int job) const {
    const int microbatch = done_[job];
    const int needs = jobs_[job].needs;
    if (microbatch == problem_.microbatches) return kNever;
    if (needs == kNone) return 0;
    if (done_[needs] <= microbatch) return kNever;
    return ends_[(needs * problem_.microbatches) + microbatch] +
           jobs_[job].delay;
  }

  double Due(int job) const {
    return (done_[job] * period_) + (rule_.stretch * jobs_[job].earliest);
  }

  // A forward must leave room for the oldest microbatch to finish, or a rank
  // could fill up with work that waits for it.
  bool Fits(int job) const {
    if (jobs_[job].memory <= 0) return true;
    const int rank = jobs_[job].rank;
    double level = ranks_[rank].memory + jobs_[job].memory;
    const int oldest = done_[InputJob(problem_.stages[rank].front())];
    const auto above = [&](int other) {
      return std::max(jobs_[other].transient, ranks_[rank].to_free);
    };
    if (KindOf(job) != ActionKind::kForward || done_[job] == oldest) {
      return level + above(job) <= problem_.room[rank];
    }
    // The most that an I takes, until its W frees it.
    double growth = above(job);
    for (int stage : problem_.stages[rank]) {
      const int f = ForwardJob(stage);
      const int i = InputJob(stage);
      const int w = WeightJob(stage);
      // A deferred W can run first.
      const double freed = done_[i] > done_[w] ? -jobs_[w].memory : 0;
      if (done_[f] == done_[i] && f > job) {
        level += std::max(0.0, jobs_[f].memory - freed);
        growth = std::max(growth, above(f));
      }
      if (jobs_[i].memory > 0)
        growth = std::max(growth, jobs_[i].memory + above(i) - freed);
    }
    return level + growth <= problem_.room[rank];
  }

  // When the first microbatch is next expected on the rank. Every delay to it
  // adds to the idle time of ranks that have filled their memory.
  double FirstMicrobatchDue(int rank) const {
    double due = kNever;
    for (int stage : problem_.stages[rank]) {
      for (int job : {ForwardJob(stage), InputJob(stage)}) {
        if (done_[job] == 0) due = std::min(due, jobs_[job].earliest + late_);
      }
    }
    return due;
  }

  void Decide(int rank, double now) {
    const double first_due = FirstMicrobatchDue(rank);
    // The jobs that are due first among those ready, short of memory, and W.
    int ready = kNone;
    int blocked = kNone;
    int weight = kNone;
    double next_arrival = kNever;
    const auto offer = [&](int& best, int job) {
      if (best == kNone || Due(job) < Due(best)) best = job;
    };
    for (int stage : problem_.stages[rank]) {
      if (Arrival(WeightJob(stage)) != kNever) offer(weight, WeightJob(stage));
      const int held = done_[ForwardJob(stage)] - done_[InputJob(stage)];
      for (int job : {InputJob(stage), ForwardJob(stage)}) {
        if (job == ForwardJob(stage) && held + 1 > caps_[stage]) continue;
        const double arrival = Arrival(job);
        if (arrival == kNever) continue;
        const double clear = (1 - rule_.overrun) * jobs_[job].time;
        if (done_[job] > 0 && std::max(now, arrival) + clear > first_due)
          continue;
        if (!Fits(job)) {
          offer(blocked, job);
        } else if (arrival <= now) {
          offer(ready, job);
        } else {
          next_arrival = std::min(next_arrival, arrival);
        }
      }
    }
    int job = ready;
    if (weight != kNone && ready == kNone) {
      if (blocked != kNone ||
          next_arrival - now >= rule_.gap * jobs_[weight].time) {
        job = weight;
      }
    } else if (weight != kNone && blocked != kNone && rule_.make_room &&
               Arrival(blocked) <= now && Due(blocked) < Due(ready)) {
      job = weight;
    }
    if (job == kNone) {
      Wake(rank, next_arrival);
    } else {
      Start(job);
    }
  }

  void Start(int job) {
    const int index = jobs_[job].rank;
    Rank& rank = ranks_[index];
    rank.clock = std::max(rank.clock, Arrival(job)) + jobs_[job].time;
    rank.memory += jobs_[job].memory;
    if (done_[job] == 0 && KindOf(job) != ActionKind::kBackwardWeight) {
      late_ = rank.clock - jobs_[job].time - jobs_[job].earliest;
    }
    ends_[(job * problem_.microbatches) + done_[job]++] = rank.clock;
    order_[index].push_back(job);
    Wake(index, rank.clock);
    if (KindOf(job) == ActionKind::kBackwardWeight) return;
    const int next = job + (KindOf(job) == ActionKind::kForward ? 3 : -3);
    if (next >= 0 && next < jobs_.size()) {
      Wake(jobs_[next].rank, rank.clock + jobs_[next].delay);
    }
  }

  void Wake(int rank, double time) {
    time = std::max(time, ranks_[rank].clock);
    if (time >= ranks_[rank].wakes) return;
    ranks_[rank].wakes = time;
    events_.emplace(time, rank);
  }

  using Event = std::pair<double, int>;

  const Problem& problem_;
  const std::vector<Job>& jobs_;
  const Rule& rule_;
  std::vector<Rank> ranks_;
  Order order_;
  std::vector<int> done_;
  std::vector<double> ends_;
  // The most microbatches that each stage may hold between F and I.
  std::vector<double> caps_;
  double period_ = 0;
  // How far the first microbatch is behind its earliest times.
  double late_ = 0;
  std::priority_queue<Event, std::vector<Event>, std::greater<>> events_;
};

}  // namespace

Rule Rule::Draw(Random& random) {
  // The best rule often has `gap` or `overrun` at an end of its range.
  const double root = random.Between(0.3, 2.3);
  return {.stretch = root * root,
          .share = random.Between(0.7, 1.4),
          .extra = random.Between(-0.5, 2),
          .gap = std::max(0.0, random.Between(-0.6, 1.1)),
          .overrun = std::clamp(random.Between(-0.8, 1.2), 1e-6, 1.0),
          .make_room = random.Chance(0.6)};
}

Rule Rule::Varied(Random& random) const {
  Rule rule = *this;
  const Rule other = Draw(random);
  const double pull = random.Chance(0.5) ? 1 : random.Between(0, 0.4);
  for (double Rule::* field : {&Rule::stretch, &Rule::share, &Rule::extra,
                               &Rule::gap, &Rule::overrun}) {
    if (random.Chance(0.35))
      rule.*field = ((1 - pull) * rule.*field) + (pull * other.*field);
  }
  if (random.Chance(0.1)) rule.make_room = !make_room;
  return rule;
}

std::optional<Candidate> ListSchedule(const Problem& problem,
                                      const Rule& rule) {
  return ListScheduler(problem, rule).Run();
}

}  // namespace pipeloom::tuner

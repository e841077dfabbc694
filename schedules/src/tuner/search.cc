#include "schedules/src/tuner/search.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <optional>
#include <utility>

#include "schedules/src/tuner/annealer.h"
#include "schedules/src/tuner/bound.h"
#include "schedules/src/tuner/list_scheduler.h"
#include "schedules/src/tuner/random.h"

namespace pipeloom::tuner {
namespace {

using Stop = TuneResult::Stop;

constexpr int kRulesPerLane = 32;
constexpr int kRoundsOfRules = 4;
constexpr int kFirstSweeps = 48;
constexpr int kEveryRun = std::numeric_limits<int>::max();
// Rounds longer than this many sweeps per action are not worth repeating.
constexpr int kSweepsPerAction = 100;

// The lanes of a round take turns at these. Cool runs polish a regular schedule
// without melting it; hot ones find a new one where memory is tight.
struct Role {
  // Otherwise the lane goes on from its own last result.
  bool from_best;
  double coolest;
  double hottest;
};
constexpr Role kRoles[] = {
    {true, 0, 0.04}, {false, 0.03, 0.12}, {true, 0.05, 0.2}, {false, 0.1, 0.4}};
constexpr int kNumRoles = std::size(kRoles);

// Sums in another order differ in their last bits.
bool Beats(double value, double other) { return value < other * (1 - 1e-10); }

struct Contest {
  const Entrant* entrant;
  double bound;
  Candidate best;
  std::vector<Candidate> lanes;
  // The best that list scheduling has done.
  double listed = std::numeric_limits<double>::infinity();
};

// What one thread does for one lane in one round.
struct Run {
  Contest* contest;
  int lane;
  uint64_t seed;
  bool tries_rules;
  int64_t length = 0;
  double seconds = 0;
  Candidate result;
  int64_t iterations = 0;
};

class Searcher {
 public:
  Searcher(const std::vector<Entrant>& entrants, Budget& budget)
      : budget_(budget),
        random_(budget.options().seed + budget.iterations_used()) {
    for (const Entrant& entrant : entrants) {
      contests_.push_back({&entrant, LowerBound(entrant.problem), entrant.best,
                           std::vector<Candidate>(budget.lanes())});
    }
  }

  Candidate TakeBest(int entrant) { return std::move(contests_[entrant].best); }

  Stop RunRounds() {
    int64_t sweeps = kFirstSweeps;
    int fruitless = 0;
    for (int round = 0;; ++round) {
      const double before = Leader().best.value;
      const std::vector<Contest*> field = Field(round);
      if (field.empty()) return Stop::kBound;
      if (budget_.interrupted()) return Stop::kInterrupted;
      if (budget_.iterations_left() == 0 || budget_.expired())
        return Stop::kBudget;
      if (fruitless == 8) return Stop::kConverged;
      RunRound(field, round, round == 0 ? kRulesPerLane : sweeps);
      const Problem& problem = field.front()->entrant->problem;
      const int64_t longest =
          int64_t{kSweepsPerAction} * problem.num_jobs() * problem.microbatches;
      if (sweeps >= longest) {
        fruitless = Beats(Leader().best.value, before) ? 0 : fruitless + 1;
      } else if (round > 0) {
        sweeps *= 2;
      }
    }
  }

 private:
  Contest& Leader() {
    return *std::ranges::min_element(
        contests_, {}, [](const Contest& c) { return c.best.value; });
  }

  // Those that could still win, and have earned the effort.
  std::vector<Contest*> Field(int round) {
    const double best = Leader().best.value;
    std::vector<Contest*> field;
    for (Contest& contest : contests_) {
      if (Beats(contest.bound, best)) field.push_back(&contest);
    }
    std::ranges::stable_sort(field, {},
                             [](const Contest* c) { return c->best.value; });
    if (round == 0 || field.empty()) return field;
    const int halvings = std::min(round - 1, 30);
    const size_t places = std::max<size_t>(2, contests_.size() >> halvings);
    if (field.size() > places) field.resize(places);
    const double cutoff =
        field.front()->best.value * (1 + (0.3 / (round * round)));
    std::erase_if(field, [&](Contest* c) { return c->best.value > cutoff; });
    return field;
  }

  void RunRound(const std::vector<Contest*>& field, int round, int64_t length) {
    std::vector<Run> runs;
    for (int lane = 0; lane < budget_.lanes(); ++lane) {
      for (Contest* contest : field) {
        // On large pipelines, more rules may do what annealing has no time for.
        const bool rules_lead = contest->listed <= 1.001 * contest->best.value;
        const bool tries_rules =
            round == 0 ||
            (round <= kRoundsOfRules && rules_lead && lane % kNumRoles == 2);
        runs.push_back({contest, lane, random_.Bits(), tries_rules});
      }
    }
    const int count = static_cast<int>(runs.size());
    const int waves = (count + budget_.threads() - 1) / budget_.threads();
    int64_t left = budget_.iterations_left();
    // A round that would leave too little for the next takes all that is left.
    double seconds = budget_.seconds_left() / waves;
    if (round == 0) {
      seconds /= 4;
      length = std::clamp<int64_t>(left / 4 / count, 1, length);
    } else if (left / count < 3 * length) {
      length = (left + count - 1) / count;
    } else if (3 * length * seconds_per_sweep_ > seconds) {
      length = left / count;
    }
    for (Run& run : runs) {
      run.length = std::min(length, left);
      run.seconds = seconds;
      left -= run.length;
    }

    const double start = budget_.seconds_used();
    floor_ = std::ranges::min(field, {}, &Contest::bound)->bound;
    first_at_floor_ = kEveryRun;
    budget_.ForEach(count, [&](int index) {
      if (runs[index].tries_rules) {
        TryRules(runs[index], index);
      } else {
        Anneal(runs[index], index);
      }
    });
    if (round > 0) {
      seconds_per_sweep_ = (budget_.seconds_used() - start) / waves / length;
    }

    // Runs after one that reached the floor were cut short at some moment or
    // other, so they do not count.
    for (int index = 0; index < count && index <= first_at_floor_; ++index) {
      Run& run = runs[index];
      budget_.Spend(run.iterations);
      if (run.result.order.empty()) continue;
      Contest& contest = *run.contest;
      if (run.tries_rules)
        contest.listed = std::min(contest.listed, run.result.value);
      if (run.result.value <= contest.best.value) contest.best = run.result;
      // One lane in four starts from the named schedule, not from a list's.
      if (round > 0 || run.lane % kNumRoles != 1) {
        contest.lanes[run.lane] = std::move(run.result);
      }
    }
  }

  // Counts an iteration that gave `value`. Returns whether to go on.
  bool Record(Run& run, int index, double value) {
    ++run.iterations;
    budget_.Report(1, value);
    if (!Beats(floor_, value)) {
      int first = first_at_floor_;
      while (index < first &&
             !first_at_floor_.compare_exchange_weak(first, index)) {
      }
    }
    return Beats(run.contest->bound, value);
  }

  bool MayContinue(const Run& run, int index) const {
    // To be repeatable, a run yields only to an earlier one.
    const int rivals = budget_.options().iterations ? index : kEveryRun - 1;
    return run.iterations < run.length && rivals < first_at_floor_ &&
           !budget_.expired();
  }

  // Draws rules at random, then varies the best.
  void TryRules(Run& run, int index) {
    const double deadline = budget_.seconds_used() + run.seconds;
    Random random(run.seed);
    Rule best;
    while (MayContinue(run, index) && budget_.seconds_used() < deadline) {
      const Rule rule = 2 * run.iterations < run.length ? Rule::Draw(random)
                                                        : best.Varied(random);
      Candidate found = ListSchedule(run.contest->entrant->problem, rule)
                            .value_or(Candidate());
      const double value = found.value;
      if (value <= run.result.value) {
        run.result = std::move(found);
        best = rule;
      }
      if (!Record(run, index, value)) return;
    }
  }

  // Cools steadily, by whichever budget is nearer its end, and spends the last
  // tenth at zero.
  void Anneal(Run& run, int index) {
    if (!MayContinue(run, index)) return;
    const Contest& contest = *run.contest;
    const Role& role = kRoles[run.lane % kNumRoles];
    const Candidate& own = contest.lanes[run.lane];
    const Candidate& from = role.from_best      ? contest.best
                            : own.order.empty() ? contest.entrant->best
                                                : own;
    Random random(run.seed);
    const double lean = random.Between(0, 1);
    const Problem& problem = contest.entrant->problem;
    // A tiny problem can afford to melt, and may have to.
    const bool tiny = problem.num_jobs() * problem.microbatches <= 100;
    const double hottest = role.hottest * (tiny ? 5 : 1);
    const double heat = role.coolest + ((hottest - role.coolest) * lean * lean);
    const double start = budget_.seconds_used();
    Annealer annealer(problem, from.order, random.Bits());
    while (MayContinue(run, index)) {
      const double progress =
          std::max(static_cast<double>(run.iterations) / run.length,
                   (budget_.seconds_used() - start) / run.seconds);
      if (progress >= 1) return;
      const double value =
          annealer.Sweep(heat * std::max(0.0, 1 - (progress / 0.9)));
      if (value < run.result.value) run.result = {annealer.order(), value};
      if (!Record(run, index, value)) return;
    }
  }

  Budget& budget_;
  Random random_;
  std::vector<Contest> contests_;

  double seconds_per_sweep_ = 0;
  // The least bound in this round, and the first run to reach it.
  double floor_ = 0;
  std::atomic<int> first_at_floor_ = 0;
};

}  // namespace

Stop Search(std::vector<Entrant>& entrants, Budget& budget) {
  Searcher searcher(entrants, budget);
  const Stop stop = searcher.RunRounds();
  for (int i = 0; i < entrants.size(); ++i)
    entrants[i].best = searcher.TakeBest(i);
  return stop;
}

}  // namespace pipeloom::tuner

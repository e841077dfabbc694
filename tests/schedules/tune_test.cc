#include "pipeloom/schedules/tune.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "pipeloom/ir/costs_io.h"
#include "pipeloom/ir/layers_io.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/lowering/lower.h"
#include "pipeloom/schedules/row_builder.h"
#include "schedules/src/tuner/annealer.h"
#include "schedules/src/tuner/bound.h"
#include "schedules/src/tuner/list_scheduler.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"

namespace pipeloom {
namespace {

using test::FailsWith;
using test::Must;
using Stop = TuneResult::Stop;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double ValueOf(const Timeline& timeline, Objective objective) {
  return objective == Objective::kStep ? timeline.step : timeline.span;
}

struct Case {
  ScheduleSize size;
  Costs costs;
  double max_memory = kInfinity;
  Objective objective = Objective::kStep;

  std::string Describe() const {
    return absl::StrCat("p=", size.ranks, " m=", size.microbatches,
                        " v=", size.stages_per_rank, " limit=", max_memory,
                        objective == Objective::kStep ? " step " : " span ",
                        SerializeCosts(costs));
  }
};

// Small whole numbers, zeros among them, and a limit that something fits. An I
// sometimes takes memory, as one that recomputes does.
Case RandomCase(const ScheduleSize& size, std::mt19937& random) {
  const int stages = size.ranks * size.stages_per_rank;
  const auto draw = [&](int low, int high) {
    std::vector<double> values(stages);
    for (double& value : values)
      value = low + static_cast<int>(random() % (high - low + 1));
    return values;
  };
  const std::vector<double> held = draw(1, 3);
  std::vector<double> input = draw(0, 4);
  std::vector<double> weight(stages);
  for (int s = 0; s < stages; ++s) {
    weight[s] = -input[s];
    input[s] -= held[s];
  }
  Case c = {size,
            {draw(0, 6), draw(0, 6), draw(0, 6),
             static_cast<double>(random() % 3), held, input, weight}};
  c.objective = random() % 2 == 0 ? Objective::kStep : Objective::kSpan;
  if (random() % 4 == 0) return c;
  const tuner::Problem problem(PlaceStages(Placement::kV, size),
                               size.microbatches, c.costs, 0, c.objective);
  c.max_memory =
      std::ranges::max(SerialPeaks(problem)) + (random() % (2 * stages + 1));
  return c;
}

// Tries every order of every rank, with microbatches in any order, by growing
// all prefixes that can run. It shares no code with the tuner. A B needs no
// trial of its own: it is an I and a W with a later send.
class Exhaustive {
 public:
  Exhaustive(const Case& c, std::vector<int> placement)
      : case_(c), placement_(std::move(placement)), ranks_(c.size.ranks) {
    const int stages = static_cast<int>(placement_.size());
    for (int k = 0; k < c.size.microbatches; ++k) {
      for (int s = 0; s < stages; ++s) Add(Action::F(s, k), s > 0 ? 1 : 0);
      for (int s = stages - 1; s >= 0; --s) {
        Add(Action::I(s, k), s == stages - 1 ? 1 : 2);
        Add(Action::W(s, k), 1);
      }
    }
  }

  double Optimum(double known = kInfinity) && {
    best_ = known;
    Grow(0, 0, kNone);
    return best_;
  }

 private:
  struct Task {
    Action action;
    int rank, needs;
    double time, memory, end = -1;
  };
  struct Rank {
    double first = -1, clock = 0, memory = 0, left = 0;
  };

  // The task needs the one `back` places before it, if that is not zero.
  void Add(const Action& action, int back) {
    const Costs& costs = case_.costs;
    const PerStage* memory[] = {&costs.memory_forward, &costs.memory_input,
                                &costs.memory_weight};
    tasks_.push_back(
        {action, placement_[action.stage],
         back == 0 ? kNone : static_cast<int>(tasks_.size()) - back,
         costs.Duration(action),
         (*memory[static_cast<int>(action.kind)])[action.stage]});
    ranks_[tasks_.back().rank].left += tasks_.back().time;
  }

  // Tasks are added in order of their starts, so each schedule comes up once,
  // but for ties.
  void Grow(int done, double now, int previous) {  // NOLINT(misc-no-recursion)
    double value = 0;
    for (const Rank& rank : ranks_) {
      const double end =
          rank.left > 0 ? std::max(rank.clock, now) + rank.left : rank.clock;
      const bool span = case_.objective == Objective::kSpan;
      value = std::max(value, !span            ? end
                              : rank.first < 0 ? rank.left
                                               : end - rank.first);
    }
    if (value >= best_) return;
    if (done == tasks_.size()) best_ = value;
    const int stride = 3 * static_cast<int>(placement_.size());
    for (int i = 0; i < tasks_.size(); ++i) {
      Task& task = tasks_[i];
      Rank& rank = ranks_[task.rank];
      if (task.end >= 0 || rank.memory + task.memory > case_.max_memory)
        continue;
      double start = rank.clock;
      if (task.needs != kNone) {
        const Task& input = tasks_[task.needs];
        if (input.end < 0) continue;
        start = std::max(
            start,
            input.end + (input.rank == task.rank ? 0 : case_.costs.comm));
      } else if (i > 0 && tasks_[i - stride].end < 0) {
        continue;  // Microbatches are numbered as they enter.
      }
      if (start < now) continue;
      if (start == now && previous != kNone && task.needs != previous &&
          task.rank < tasks_[previous].rank && tasks_[previous].time > 0) {
        continue;
      }
      const Rank before = rank;
      task.end = start + task.time;
      rank = {before.first < 0 ? start : before.first, task.end,
              before.memory + task.memory, before.left - task.time};
      Grow(done + 1, start, i);
      rank = before;
      task.end = -1;
    }
  }

  const Case& case_;
  std::vector<int> placement_;
  std::vector<Rank> ranks_;
  std::vector<Task> tasks_;
  double best_ = kInfinity;
};

// Checks what every result promises, by the simulator's figures.
void ExpectSound(const TuneResult& result, const TuneOptions& options) {
  ASSERT_OK(Lower(result.schedule, {.costs = result.costs}));
  const Timeline timeline = Must(Simulate(result.schedule, result.costs));
  EXPECT_EQ(ValueOf(timeline, options.objective), result.value);
  EXPECT_LE(std::ranges::max(timeline.peak_memory), result.peak_memory);
  EXPECT_LE(result.peak_memory, options.max_memory * (1 + 1e-12));
  EXPECT_LE(result.lower_bound, result.value + 1e-9);
  EXPECT_LE(result.iterations, options.iterations.value_or(1 << 30));
  for (const TuneResult::Named& named : result.named) {
    EXPECT_EQ(named.fits, named.peak_memory <= options.max_memory)
        << named.name;
    if (named.fits) {
      EXPECT_LE(result.value, named.value + 1e-9) << named.name;
    }
  }
}

TEST(TuneTest, FindsTheOptimumOfTinyCases) {
  constexpr ScheduleSize kSizes[] = {{1, 2, 2}, {2, 1, 2}, {2, 2, 1},
                                     {2, 3, 1}, {3, 2, 1}, {2, 2, 2}};
  for (int seed = 0; seed < test::Seeds(60); ++seed) {
    std::mt19937 random(seed);
    const Case c = RandomCase(kSizes[seed % std::size(kSizes)], random);
    SCOPED_TRACE(absl::StrCat("seed ", seed, ": ", c.Describe()));
    const TuneOptions options = {.objective = c.objective,
                                 .max_memory = c.max_memory,
                                 .iterations = 4000,
                                 .threads = 1};
    const TuneResult result = Must(Tune(c.size, c.costs, options));
    ExpectSound(result, options);
    // Starting just above the tuner's value, the search must come down to it.
    double optimum = result.value + 0.5;
    for (Placement placement : {Placement::kV, Placement::kLoop}) {
      optimum = Exhaustive(c, PlaceStages(placement, c.size)).Optimum(optimum);
    }
    EXPECT_EQ(result.value, optimum);
    EXPECT_LE(result.lower_bound, optimum + 1e-9);
  }
}

// The parts keep their own clocks, and the simulator must agree with each.
TEST(TuneTest, EveryOrderOnTheWayIsValidFitsAndIsNotBelowTheBound) {
  for (int seed = 0; seed < test::Seeds(150); ++seed) {
    std::mt19937 random(seed);
    const auto count = [&](int most) {
      return 1 + static_cast<int>(random() % most);
    };
    const Case c = RandomCase({count(5), count(12), count(3)}, random);
    SCOPED_TRACE(absl::StrCat("seed ", seed, ": ", c.Describe()));
    const tuner::Problem problem(PlaceStages(Placement::kV, c.size),
                                 c.size.microbatches, c.costs, c.max_memory,
                                 c.objective);
    const auto check = [&](const tuner::Order& order, double value) {
      const Timeline timeline =
          Must(Simulate(ToSchedule(problem, order), c.costs));
      EXPECT_EQ(ValueOf(timeline, c.objective), value);
      EXPECT_LE(std::ranges::max(timeline.peak_memory), c.max_memory);
      EXPECT_LE(LowerBound(problem), value + 1e-9);
    };
    tuner::Random rules(seed);
    const auto listed = ListSchedule(problem, tuner::Rule::Draw(rules));
    ASSERT_TRUE(listed.has_value());
    check(listed->order, listed->value);
    tuner::Annealer annealer(problem, listed->order, seed);
    for (int sweep = 200; sweep >= 0; --sweep) {
      const double value = annealer.Sweep(sweep * 0.003);
      if (sweep % 25 == 0) check(annealer.order(), value);
    }
  }
}

// Two stages a rank, and memory for a third of what ZB-V holds.
const Costs kTight = {
    .forward = 15, .backward_input = 13, .backward_weight = 8, .comm = 1};
constexpr ScheduleSize kTightSize = {6, 12, 2};

TEST(TuneTest, BeatsTheNamedSchedulesWhereMemoryIsTight) {
  const TuneOptions options = {.max_memory = 6, .iterations = 3000};
  const TuneResult result = Must(Tune(kTightSize, kTight, options));
  ExpectSound(result, options);
  const auto rival =
      std::ranges::find_if(result.named, &TuneResult::Named::fits);
  ASSERT_NE(rival, result.named.end());
  EXPECT_LT(result.value, 0.98 * rival->value);
  EXPECT_EQ(result.stop, Stop::kBudget);
}

TEST(TuneTest, TheSameSeedAndIterationsGiveTheSameScheduleOnAnyThreads) {
  for (double max_memory : {6.0, 12.0}) {
    TuneOptions options = {
        .max_memory = max_memory, .iterations = 700, .seed = 5, .threads = 1};
    const TuneResult first = Must(Tune(kTightSize, kTight, options));
    options.threads = 7;
    const TuneResult second = Must(Tune(kTightSize, kTight, options));
    EXPECT_EQ(first.schedule, second.schedule);
    EXPECT_EQ(first.iterations, second.iterations);
    options.seed = 6;
    EXPECT_NE(first.schedule, Must(Tune(kTightSize, kTight, options)).schedule);
  }
}

TEST(TuneTest, StopsAtTheBound) {
  const TuneResult result =
      Must(Tune({4, 8}, {}, {.max_memory = 4, .seconds = 600}));
  EXPECT_EQ(result.stop, Stop::kBound);
  EXPECT_EQ(result.value, 27);
  EXPECT_EQ(result.lower_bound, 27);
}

TEST(TuneTest, SplitsABackwardOnlyWhereAnotherRankGains) {
  const Schedule schedule = Must(Tune({4, 8}, {}, {.max_memory = 4})).schedule;
  const auto whole = [&](int rank) {
    return std::ranges::count(schedule.rows[rank], ActionKind::kBackward,
                              &Action::kind);
  };
  EXPECT_EQ(whole(0), 8);
  EXPECT_LT(whole(3), 8);
}

TEST(TuneTest, KeepsItsBestWhenInterrupted) {
  std::atomic<bool> interrupt = false;
  double shown = kInfinity;
  TuneOptions options = {
      .max_memory = 6, .seconds = 600, .interrupt = &interrupt};
  options.on_progress = [&](const TuneProgress& progress) {
    shown = progress.best;
    if (progress.iterations > 0) interrupt = true;
  };
  const TuneResult result = Must(Tune(kTightSize, kTight, options));
  EXPECT_EQ(result.stop, Stop::kInterrupted);
  EXPECT_LE(result.value, shown);
  ExpectSound(result, options);
}

TEST(TuneTest, SaysTheLeastMemoryThatWouldFit) {
  // The loop puts 1 + 2 and 2 + 1 on the ranks, where a V would put 2 + 2.
  const Costs costs = {.memory_forward = {1, 2, 2, 1},
                       .memory_input = 0.0,
                       .memory_weight = {-1, -2, -2, -1}};
  const auto refused = Tune({2, 4, 2}, costs, {.max_memory = 2.9});
  EXPECT_TRUE(absl::IsResourceExhausted(refused.status()));
  EXPECT_THAT(refused, FailsWith("the least that would do is 3"));
  const TuneOptions options = {.max_memory = 3, .iterations = 200};
  const TuneResult result = Must(Tune({2, 4, 2}, costs, options));
  ExpectSound(result, options);
  EXPECT_THAT(result.schedule.placement, testing::ElementsAre(0, 1, 0, 1));
}

TEST(TuneTest, TakesCostsOfZeroAndMemoryThatIsNeverFreed) {
  const TuneOptions options = {.max_memory = 5, .iterations = 300};
  for (const Costs& costs :
       {Costs{0.0, 0.0, 0.0}, Costs{0.0, 0.0, 0.0, 1}, Costs{.comm = 1e9},
        Costs{.memory_input = -0.5, .memory_weight = 0.0},
        Costs{.memory_forward = 0.0},
        Costs{0.1, 0.2, 0.3, 0.7, 0.3, -0.1, -0.2}}) {
    SCOPED_TRACE(SerializeCosts(costs));
    ExpectSound(Must(Tune({3, 7}, costs, options)), options);
  }
}

TEST(TuneTest, RefusesBadInput) {
  EXPECT_THAT(Tune({0, 4}, {}), FailsWith("number of ranks"));
  EXPECT_THAT(Tune({2, 4, 65}, {}), FailsWith("at most 64"));
  EXPECT_THAT(Tune({2, 4}, {.forward = {1, 2, 3}}),
              FailsWith("lists 3 values"));
  EXPECT_THAT(Tune({2, 4}, {.forward = {1, -2}}), FailsWith("stage 1"));
  EXPECT_THAT(Tune({2, 4}, {.comm = kInfinity}), FailsWith("not finite"));
  EXPECT_THAT(Tune({2, 4}, {}, {.max_memory = std::nan("")}),
              FailsWith("memory limit"));
  EXPECT_THAT(Tune({2, 4}, {}, {.seconds = -1}), FailsWith("seconds"));
  EXPECT_THAT(Tune({2, 4}, {}, {.iterations = -1}), FailsWith("iterations"));
  EXPECT_THAT(TuneLayers({4, 4, 2}, {.num_layers = 7}),
              FailsWith("7 layers are too few for 8 stages"));
}

TEST(TuneLayersTest, GainsAQuarterOnAHeavyOutputLayer) {
  std::vector<double> time(33, 1);
  time.back() = 3;
  const LayerCosts layers = {33, {time, time, time}};
  // What 1F1B holds on the even split.
  const TuneOptions options = {.max_memory = 40, .iterations = 3000};
  const TuneResult result = Must(TuneLayers({8, 32}, layers, options));
  ExpectSound(result, options);
  EXPECT_OK(CheckLayerSplit(result.split));
  EXPECT_EQ(result.split.num_layers(), 33);
  EXPECT_EQ(result.costs, StageCosts(layers, result.split));
  // Some rank has five layers' work.
  EXPECT_EQ(result.lower_bound, 5 * 3 * 32);
  const auto rival =
      std::ranges::find_if(result.named, &TuneResult::Named::fits);
  ASSERT_NE(rival, result.named.end());
  EXPECT_GE(rival->value / result.value, 1.25) << rival->name;
}

TEST(TuneLayersTest, RecomputesOnlyWhereMemoryIsShort) {
  const LayerCosts layers = {.num_layers = 16, .memory_checkpoint = 0.1};
  const auto recomputes = [&](double max_memory) {
    const TuneOptions options = {.max_memory = max_memory, .iterations = 1000};
    const TuneResult result = Must(TuneLayers({4, 16, 1}, layers, options));
    ExpectSound(result, options);
    return std::ranges::count_if(result.split.stages, &LayerRange::recompute);
  };
  EXPECT_EQ(recomputes(64), 0);
  EXPECT_GT(recomputes(5), 0);
  // The last stage runs its backward straight after its forward.
  EXPECT_LT(recomputes(5), 4);
}

TEST(TuneLayersTest, CountsWhatARecomputingStageHoldsDuringItsBackward) {
  const LayerCosts layers = {.num_layers = 8, .memory_checkpoint = 0.0};
  const auto refused = TuneLayers({2, 4, 1}, layers, {.max_memory = 3.9});
  EXPECT_THAT(refused, FailsWith("the least that would do is 4"));
  // With a layer to a stage, each recomputed, one layer is alive at a time.
  EXPECT_THAT(TuneLayers({2, 4}, layers, {.max_memory = 0.9}),
              FailsWith("the least that would do is 1"));
  const TuneOptions options = {.max_memory = 1, .iterations = 100};
  const TuneResult result = Must(TuneLayers({2, 4}, layers, options));
  ExpectSound(result, options);
  EXPECT_EQ(result.split.num_stages(), 8);
}

TEST(TuneLayersTest, IsRepeatableAndFindsTheBestSplitOfTinyModels) {
  for (int seed = 0; seed < test::Seeds(8); ++seed) {
    std::mt19937 random(seed);
    std::vector<double> time(6);
    for (double& value : time) value = 1 + (random() % 9);
    const LayerCosts layers = {6, {time, time, 2.0, 1}};
    SCOPED_TRACE(SerializeLayerCosts(layers));
    TuneOptions options = {.iterations = 1000, .threads = 1};
    const TuneResult result = Must(TuneLayers({2, 3, 1}, layers, options));
    double optimum = kInfinity;
    for (int cut = 1; cut < 6; ++cut) {
      const Case c = {{2, 3, 1}, StageCosts(layers, {{{0, cut}, {cut, 6}}})};
      optimum = Exhaustive(c, {0, 1}).Optimum(optimum);
    }
    EXPECT_EQ(result.value, optimum);
    EXPECT_LE(result.lower_bound, optimum);
    options.threads = 3;
    EXPECT_EQ(Must(TuneLayers({2, 3, 1}, layers, options)).schedule,
              result.schedule);
  }
}

}  // namespace
}  // namespace pipeloom

#include "schedules/src/tuner/partition.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <utility>

#include "schedules/src/tuner/annealer.h"
#include "schedules/src/tuner/bound.h"
#include "schedules/src/tuner/list_scheduler.h"
#include "schedules/src/tuner/problem.h"
#include "schedules/src/tuner/random.h"

namespace pipeloom::tuner {
namespace {

constexpr int kStepsPerStage = 200;
constexpr int kMostSteps = 10'000;
constexpr int kSweepsPerSplit = 6;

// Lower is better: first the memory that is lacking, then the time.
struct Score {
  double excess = 0;
  double time = 0;

  friend auto operator<=>(const Score&, const Score&) = default;
};

// The largest value, plus a little for the others that are near it, so that
// lowering one of several equal peaks counts as progress.
double SoftMax(const std::vector<double>& values) {
  const double largest = std::ranges::max(values);
  if (largest <= 0) return largest;
  double crowding = 0;
  for (double value : values) {
    double ratio = std::max(0.0, value) / largest;
    for (int i = 0; i < 3; ++i) ratio *= ratio;
    crowding += ratio / values.size();
  }
  return largest * (1 + (0.004 * crowding));
}

// A stand-in for the idle time that bounds miss, which grows as stages become
// unequal: a rank waits for its neighbour's long action, or is caught in one.
double Lumpiness(const Problem& problem) {
  double squares = 0;
  for (const Job& job : problem.jobs) squares += job.time * job.time;
  return problem.mean_time > 0
             ? 10 * squares / problem.num_jobs() / problem.mean_time
             : 0;
}

double Work(const Costs& costs, int layer) {
  return costs.forward[layer] + costs.backward_input[layer] +
         costs.backward_weight[layer];
}

bool MayRecompute(const LayerCosts& layers, const PartitionRequest& request) {
  return layers.knows_checkpoints() && std::isfinite(request.max_memory);
}

Problem ProblemOf(const LayerCosts& layers, const LayerSplit& split,
                  const PartitionRequest& request) {
  return {request.placement,  request.microbatches, StageCosts(layers, split),
          request.max_memory, request.objective,    request.buffers};
}

// Cuts where the running total of work is nearest each stage's share.
LayerSplit BalancedSplit(const LayerCosts& layers, int num_stages) {
  double left = 0;
  for (int i = 0; i < layers.num_layers; ++i) left += Work(layers.costs, i);
  LayerSplit split;
  for (int later = num_stages - 1; later >= 0; --later) {
    const int begin = split.num_layers();
    const double share = left / (later + 1);
    int end = begin;
    double work = 0;
    do {
      work += Work(layers.costs, end++);
    } while (end < layers.num_layers - later &&
             (later == 0 || work + (Work(layers.costs, end) / 2) <= share));
    left -= work;
    split.stages.push_back({begin, end});
  }
  return split;
}

// Turns a stage's recomputation on or off, or has one stage give up a layer and
// another gain one, shifting those between. Often both are on one rank, which
// keeps the ranks' balance.
void Vary(LayerSplit& split, const std::vector<int>& placement,
          bool may_recompute, Random& random) {
  std::vector<LayerRange>& stages = split.stages;
  const int from = random.Below(split.num_stages());
  int to = random.Below(split.num_stages());
  if (random.Chance(0.5)) {
    const std::vector<int> mates = StagesOfRank(placement, placement[from]);
    if (mates.size() > 1) to = mates[random.Below(mates.size())];
  }
  if (may_recompute && random.Chance(0.2)) {
    stages[from].recompute = !stages[from].recompute;
    return;
  }
  if (stages[from].end - stages[from].begin == 1) return;
  for (int stage = std::min(from, to); stage < std::max(from, to); ++stage) {
    stages[stage].end += from < to ? -1 : 1;
    stages[stage + 1].begin = stages[stage].end;
  }
}

LayerSplit Anneal(const LayerCosts& layers, const PartitionRequest& request,
                  bool may_recompute,
                  const std::function<Score(const LayerSplit&)>& judge) {
  const int num_stages = static_cast<int>(request.placement.size());
  LayerSplit split = BalancedSplit(layers, num_stages);
  Score score = judge(split);
  if (may_recompute) {
    // One stage at a time cannot show what recomputing everywhere gains.
    LayerSplit all = split;
    for (LayerRange& stage : all.stages) stage.recompute = true;
    if (const Score other = judge(all); other < score) {
      split = all;
      score = other;
    }
  }
  LayerSplit best = split;
  Score best_score = score;
  Random random(request.seed);
  const int steps = std::min(kMostSteps, kStepsPerStage * num_stages);
  for (int step = 0; step < steps && !request.should_stop(); ++step) {
    LayerSplit next = split;
    do {
      Vary(next, request.placement, may_recompute, random);
    } while (random.Chance(0.3));
    if (next == split) continue;
    const Score next_score = judge(next);
    const double heat = 1 - (static_cast<double>(step) / steps);
    const double slack = 1 + (0.01 * heat * heat * heat * random.Between(0, 1));
    if (next_score > Score{score.excess * slack, score.time * slack}) continue;
    split = std::move(next);
    score = next_score;
    if (score < best_score) {
      best = split;
      best_score = score;
    }
  }
  return best;
}

}  // namespace

LayerSplit FastestSplit(const LayerCosts& layers,
                        const PartitionRequest& request) {
  const auto judge = [&](const LayerSplit& split) -> Score {
    const Problem problem = ProblemOf(layers, split, request);
    const double excess = Excess(problem, SerialPeaks(problem));
    if (excess > 0) return {.excess = excess};
    return {.time = SoftMax(RankBounds(problem)) + Lumpiness(problem)};
  };
  return Anneal(layers, request, MayRecompute(layers, request), judge);
}

LayerSplit SmallestSplit(const LayerCosts& layers,
                         const PartitionRequest& request) {
  const auto judge = [&](const LayerSplit& split) -> Score {
    const Problem problem = ProblemOf(layers, split, request);
    return {.excess = std::min(SoftMax(SerialPeaks(problem)),
                               SoftMax(SerialPeaks(problem, /*whole=*/true)))};
  };
  return Anneal(layers, request, MayRecompute(layers, request), judge);
}

Refined RefineSplit(const LayerCosts& layers, const PartitionRequest& request,
                    LayerSplit split, Order order, int64_t iterations) {
  Random random(request.seed);
  Refined refined;
  Candidate current = {std::move(order)};
  Rule rule;
  // A model with few splits has had them all long before this.
  const int64_t patience =
      int64_t{kStepsPerStage} * split.num_stages() * layers.num_layers;
  for (int64_t stale = 0; stale < patience && !request.should_stop() &&
                          refined.iterations + kSweepsPerSplit < iterations;
       ++stale) {
    LayerSplit next = split;
    const bool new_rule = random.Chance(0.02);
    const Rule next_rule = new_rule ? rule.Varied(random) : rule;
    if (!new_rule && !refined.best.order.empty()) {
      do {
        Vary(next, request.placement, MayRecompute(layers, request), random);
      } while (random.Chance(0.4));
      if (next == split) continue;
    }
    const Problem problem = ProblemOf(layers, next, request);
    const double tolerated =
        current.value * (1 + (0.003 * random.Between(0, 1)));
    if (Excess(problem, SerialPeaks(problem)) > 0 ||
        LowerBound(problem) > std::min(tolerated, 1.002 * refined.best.value)) {
      // This is several times cheaper than a sweep.
      refined.iterations += static_cast<int>(stale % 4 == 0);
      continue;
    }
    refined.iterations += 1 + kSweepsPerSplit;
    std::optional<Candidate> listed;
    if (new_rule || current.order.empty() ||
        Excess(problem, Peaks(problem, current.order)) > 0) {
      listed = ListSchedule(problem, next_rule);
      if (!listed) continue;
    }
    Annealer annealer(problem, (listed ? *listed : current).order,
                      random.Bits());
    for (int i = 0; i < kSweepsPerSplit; ++i) annealer.Sweep(0);
    if (annealer.value() > tolerated) continue;
    split = std::move(next);
    rule = next_rule;
    current = {annealer.order(), annealer.value()};
    if (current.value < refined.best.value) {
      refined.split = split;
      refined.best = current;
      stale = 0;
    }
  }
  return refined;
}

double LayersLowerBound(const LayerCosts& layers, int ranks, int microbatches) {
  std::vector<double> work(layers.num_layers);
  // One microbatch visits every rank, there and back.
  const Costs& costs = layers.costs;
  const double latency =
      costs.ranks_per_node > 0 && costs.comm_between_nodes > 0
          ? std::min(costs.comm, costs.comm_between_nodes)
          : costs.comm;
  double round_trip = 2 * (ranks - 1) * latency;
  for (int i = 0; i < layers.num_layers; ++i) {
    work[i] = Work(costs, i) - costs.overlap * costs.forward[i] +
              costs.optimizer_step[i] / microbatches;
    round_trip += costs.forward[i] + costs.backward_input[i];
  }
  std::ranges::sort(work, std::greater());
  std::vector<double> sums(work.size() + 1);
  std::partial_sum(work.begin(), work.end(), sums.begin() + 1);
  double busiest = sums.back() / ranks;
  // Of the k*p + 1 heaviest layers, some rank has k + 1.
  for (int k = 0; k * ranks < layers.num_layers; ++k) {
    busiest = std::max(busiest, sums[(k * ranks) + 1] - sums[(k * ranks) - k]);
  }
  return std::max(round_trip, microbatches * busiest);
}

}  // namespace pipeloom::tuner

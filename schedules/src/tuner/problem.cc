#include "schedules/src/tuner/problem.h"

#include <algorithm>
#include <utility>

namespace pipeloom::tuner {
namespace {

// One microbatch's jobs on a rank that holds `stages`.
std::vector<int> SerialJobs(const std::vector<int>& stages) {
  std::vector<int> jobs(stages.size());
  std::ranges::transform(stages, jobs.begin(), ForwardJob);
  for (auto stage = stages.rbegin(); stage != stages.rend(); ++stage)
    jobs.insert(jobs.end(), {InputJob(*stage), WeightJob(*stage)});
  return jobs;
}

// The most that a rank holds during `jobs`, and what they leave behind.
std::pair<double, double> PeakAndRest(const Problem& problem, int rank,
                                      const std::vector<int>& jobs,
                                      bool whole = false) {
  const MemoryParts& rest = problem.at_rest[rank];
  double level = 0, peak = 0;
  for (int job : jobs) {
    Action action = Action::Compute(KindOf(job), StageOf(job), 0);
    if (whole && action.kind == ActionKind::kBackwardWeight) continue;
    if (whole && action.kind == ActionKind::kBackwardInput)
      action.kind = ActionKind::kBackward;
    peak = std::max(peak, ApplyMemory(action, problem.costs, level));
  }
  return {rest.resident() + std::max(peak, level + rest.transient), level};
}

}  // namespace

Problem::Problem(std::vector<int> stage_ranks, int microbatches,
                 const Costs& given, double max_memory, Objective objective,
                 int buffers)
    : placement(std::move(stage_ranks)),
      stages(std::ranges::max(placement) + 1),
      jobs(3 * placement.size()),
      microbatches(microbatches),
      objective(objective) {
  const StageGraph chain(num_stages(), {});
  costs = WithMessageOverhead(given, placement, chain);
  at_rest = MemoryAtRest(costs, placement, chain,
                         std::vector<int>(num_ranks(), buffers));
  for (const MemoryParts& parts : at_rest)
    room.push_back(max_memory * (1 + 1e-12) - parts.resident());
  updates = OptimizerSteps(costs, placement, num_ranks());
  if (objective == Objective::kStep)
    updates.assign(num_ranks(), std::ranges::max(updates));

  const auto add = [&](int index, const PerStage& time, const PerStage& memory,
                       const PerStage& transient, int needs) {
    const int stage = StageOf(index);
    Job& job = jobs[index];
    job = {.rank = placement[stage],
           .time = time[stage],
           .memory = memory[stage],
           .needs = needs,
           .transient = transient[stage]};
    mean_time += job.time / num_jobs();
    if (needs == kNone) return;
    if (jobs[needs].rank != job.rank)
      job.delay = costs.Delay({StageOf(needs), stage}, placement);
    job.earliest = jobs[needs].earliest + jobs[needs].time + job.delay;
  };
  const int last = num_stages() - 1;
  for (int s = 0; s <= last; ++s) {
    stages[placement[s]].push_back(s);
    add(ForwardJob(s), costs.forward, costs.memory_forward,
        costs.transient_forward, s == 0 ? kNone : ForwardJob(s - 1));
  }
  for (int s = last; s >= 0; --s) {
    add(InputJob(s), costs.backward_input, costs.memory_input,
        costs.transient_input, s == last ? ForwardJob(s) : InputJob(s + 1));
    add(WeightJob(s), costs.backward_weight, costs.memory_weight,
        costs.transient_weight, InputJob(s));
  }
}

double Problem::Origin(int rank) const {
  const double start = objective == Objective::kStep
                           ? 0
                           : jobs[ForwardJob(stages[rank].front())].earliest;
  return start - updates[rank];
}

Problem WithPairsHidden(const Problem& problem, double max_memory) {
  Costs costs = problem.costs;
  std::vector<double> forward(problem.num_stages());
  for (int stage = 0; stage < problem.num_stages(); ++stage)
    forward[stage] = costs.forward[stage] * (1 - costs.overlap);
  costs.forward = std::move(forward);
  return {problem.placement, problem.microbatches, costs, max_memory,
          problem.objective};
}

Order SerialOrder(const Problem& problem) {
  Order order(problem.num_ranks());
  for (int rank = 0; rank < problem.num_ranks(); ++rank) {
    const std::vector<int> jobs = SerialJobs(problem.stages[rank]);
    for (int i = 0; i < problem.microbatches; ++i)
      order[rank].insert(order[rank].end(), jobs.begin(), jobs.end());
  }
  return order;
}

std::vector<double> SerialPeaks(const Problem& problem, bool whole) {
  std::vector<double> peaks;
  for (int rank = 0; rank < problem.num_ranks(); ++rank) {
    const auto [peak, level] =
        PeakAndRest(problem, rank, SerialJobs(problem.stages[rank]), whole);
    // Whatever a microbatch leaves behind adds up.
    peaks.push_back(peak + ((problem.microbatches - 1) * std::max(0.0, level)));
  }
  return peaks;
}

std::vector<double> Peaks(const Problem& problem, const Order& order) {
  std::vector<double> peaks(problem.num_ranks());
  for (int rank = 0; rank < problem.num_ranks(); ++rank)
    peaks[rank] = PeakAndRest(problem, rank, order[rank]).first;
  return peaks;
}

double Excess(const Problem& problem, const std::vector<double>& peaks) {
  double excess = 0;
  for (int rank = 0; rank < peaks.size(); ++rank) {
    excess += std::max(0.0, peaks[rank] - problem.at_rest[rank].resident() -
                                problem.room[rank]);
  }
  return excess;
}

Order ToOrder(const Schedule& schedule) {
  Order order;
  for (const std::vector<Action>& actions : schedule.rows) {
    std::vector<int>& row = order.emplace_back();
    for (const Action& action : actions) {
      ForEachPart(action, [&](const Action& part) {
        const bool both = part.kind == ActionKind::kBackward;
        if (part.kind == ActionKind::kForward) {
          row.push_back(ForwardJob(part.stage));
        }
        if (both || part.kind == ActionKind::kBackwardInput) {
          row.push_back(InputJob(part.stage));
        }
        if (both || part.kind == ActionKind::kBackwardWeight) {
          row.push_back(WeightJob(part.stage));
        }
      });
    }
  }
  return order;
}

Schedule ToSchedule(const Problem& problem, const Order& order) {
  Schedule schedule = {.num_microbatches = problem.microbatches,
                       .placement = problem.placement};
  std::vector<int> done(problem.num_jobs());
  for (const std::vector<int>& jobs : order) {
    std::vector<Action>& row = schedule.rows.emplace_back();
    row.reserve(jobs.size());
    for (int job : jobs) {
      row.push_back(Action::Compute(KindOf(job), StageOf(job), done[job]++));
    }
  }
  return schedule;
}

}  // namespace pipeloom::tuner

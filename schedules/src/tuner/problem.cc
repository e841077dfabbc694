#include "schedules/src/tuner/problem.h"

#include <algorithm>
#include <utility>

#include "pipeloom/ir/simulator.h"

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

// The most that `jobs` hold, by the simulator's rule, and what they leave.
std::pair<double, double> PeakAndRest(const Problem& problem,
                                      const std::vector<int>& jobs) {
  double level = 0, peak = 0;
  for (int job : jobs) {
    const Action action = Action::Compute(KindOf(job), StageOf(job), 0);
    peak = std::max(peak, ApplyMemory(action, problem.costs, level));
  }
  return {peak, level};
}

}  // namespace

Problem::Problem(std::vector<int> stage_ranks, int microbatches,
                 const Costs& costs, double max_memory, Objective objective)
    : costs(costs),
      placement(std::move(stage_ranks)),
      stages(std::ranges::max(placement) + 1),
      jobs(3 * placement.size()),
      microbatches(microbatches),
      room(stages.size(), max_memory * (1 + 1e-12)),
      objective(objective) {
  const auto add = [&](int index, double time, double memory, int needs) {
    Job& job = jobs[index];
    job = {placement[StageOf(index)], time, memory, needs};
    mean_time += time / num_jobs();
    if (needs == kNone) return;
    if (jobs[needs].rank != job.rank) job.delay = costs.comm;
    job.earliest = jobs[needs].earliest + jobs[needs].time + job.delay;
  };
  const int last = num_stages() - 1;
  for (int s = 0; s <= last; ++s) {
    stages[placement[s]].push_back(s);
    add(ForwardJob(s), costs.forward[s], costs.memory_forward[s],
        s == 0 ? kNone : ForwardJob(s - 1));
  }
  for (int s = last; s >= 0; --s) {
    add(InputJob(s), costs.backward_input[s], costs.memory_input[s],
        s == last ? ForwardJob(s) : InputJob(s + 1));
    add(WeightJob(s), costs.backward_weight[s], costs.memory_weight[s],
        InputJob(s));
  }
}

double Problem::Origin(int rank) const {
  if (objective == Objective::kStep) return 0;
  return jobs[ForwardJob(stages[rank].front())].earliest;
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

std::vector<double> SerialPeaks(const Problem& problem) {
  std::vector<double> peaks;
  for (const std::vector<int>& stages : problem.stages) {
    const auto [peak, level] = PeakAndRest(problem, SerialJobs(stages));
    // Whatever a microbatch leaves behind adds up.
    peaks.push_back(peak + ((problem.microbatches - 1) * std::max(0.0, level)));
  }
  return peaks;
}

std::vector<double> Peaks(const Problem& problem, const Order& order) {
  std::vector<double> peaks;
  for (const std::vector<int>& row : order)
    peaks.push_back(PeakAndRest(problem, row).first);
  return peaks;
}

double Excess(const Problem& problem, const std::vector<double>& peaks) {
  double excess = 0;
  for (int rank = 0; rank < peaks.size(); ++rank) {
    excess += std::max(0.0, peaks[rank] - problem.room[rank]);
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

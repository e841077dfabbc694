// Each argument looks at one rank, and bounds the time from the start of a
// first forward to the end of the step. For the span, the pipeline is cut to
// begin at some rank's first stage and end at that rank's last W.

#include "schedules/src/tuner/bound.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

namespace pipeloom::tuner {
namespace {

// Work that a rank has done, or has yet to do, for an activation that it holds.
struct Item {
  double work = 0;
  double memory = 0;
};

// At least the work in any choice of up to `copies` of each item within `room`.
double MostWork(std::vector<Item> items, int copies, double room) {
  double work = 0;
  std::erase_if(items, [&](const Item& item) {
    if (item.memory <= 0) work += copies * item.work;
    return item.memory <= 0 || item.memory > room;
  });
  if (items.empty()) return work;
  std::ranges::sort(items, std::greater(),
                    [](const Item& item) { return item.work / item.memory; });
  // Two relaxations: items may be cut, or only their number is limited.
  double by_memory = 0;
  double left = room;
  double least_memory = room;
  double most_work = 0;
  for (const Item& item : items) {
    const double taken = std::clamp<double>(left / item.memory, 0, copies);
    by_memory += taken * item.work;
    left -= taken * item.memory;
    least_memory = std::min(least_memory, item.memory);
    most_work = std::max(most_work, item.work);
  }
  const double by_count = std::floor((room / least_memory) + 1e-9) * most_work;
  return work + std::min(by_memory, by_count);
}

// A moment on a rank, how far it lies from one end of the step at least, and
// how much of the rank's work can lie between the two at most.
struct Cut {
  double distance = 0;
  double work = 0;
};

class RankBound {
 public:
  // Bounds the time from `start` to `finish`, which are times in the first
  // microbatch's passage through an empty pipeline. If `own_weights`, the
  // rank's Ws count towards the end.
  RankBound(const Problem& problem, int rank, double start, double finish,
            bool own_weights)
      : problem_(problem),
        jobs_(problem.jobs),
        stages_(problem.stages[rank]),
        start_(start),
        finish_(finish),
        own_weights_(own_weights),
        room_(problem.room[rank]) {
    // The arguments from memory need a stage to hold nothing negative.
    for (int stage : stages_) {
      if (Held(ForwardJob(stage)) < 0 || Held(InputJob(stage)) < 0 ||
          Held(WeightJob(stage)) < -1e-12 * Held(ForwardJob(stage))) {
        room_ = std::numeric_limits<double>::infinity();
      }
    }
  }

  double Value() const { return std::max(FromCuts(), FromTurnover()); }

 private:
  // What a stage holds for a microbatch after `job`.
  double Held(int job) const {
    double held = 0;
    for (int j = ForwardJob(StageOf(job)); j <= job; ++j)
      held += jobs_[j].memory;
    // A whole backward may never hold what an I leaves.
    const bool may_skip = KindOf(job) == ActionKind::kBackwardInput &&
                          problem_.costs.transient_backward[StageOf(job)] > 0;
    return may_skip ? std::min(held, Held(ForwardJob(StageOf(job)))) : held;
  }
  double Time(int job) const { return jobs_[job].time; }
  double End(int job) const { return jobs_[job].earliest + jobs_[job].time; }

  // The rank idles while the first microbatch goes to the end and returns,
  // once memory or microbatches run out, and likewise for the last one. All the
  // work that fits in neither stretch lies between them.
  double FromCuts() const {
    const int others = problem_.microbatches - 1;
    double forwards = 0;
    double backwards = 0;
    double weights = 0;
    double room = room_;
    std::vector<Item> after_forward;
    std::vector<Item> before_backward;
    std::vector<Item> before_weight;
    std::vector<Cut> heads;
    for (int stage : stages_) {
      const int f = ForwardJob(stage);
      const int i = InputJob(stage);
      const int w = WeightJob(stage);
      // Until a forward's first input comes, only earlier stages can work.
      heads.push_back({jobs_[f].earliest - start_,
                       forwards + MostWork(after_forward, others, room)});
      forwards += Time(f);
      backwards += Time(i) + Time(w);
      weights += Time(w);
      room -= Held(f);
      after_forward.push_back({Time(f), Held(f)});
      before_backward.push_back({Time(i) + Time(w), Held(f)});
      before_backward.push_back({Time(w), Held(i)});
      before_weight.push_back({Time(w), Held(i)});
    }
    const int first = stages_.front();
    const int last = stages_.back();
    heads.push_back({jobs_[InputJob(last)].earliest - start_,
                     forwards + MostWork(after_forward, others, room)});
    const double most_backwards =
        std::min(others * backwards, MostWork(before_backward, others, room));
    std::vector<Cut> tails = {
        // After its last F, and after its last I.
        {finish_ - End(ForwardJob(last)), backwards + most_backwards},
        {finish_ - End(InputJob(first)),
         std::min(problem_.microbatches * weights,
                  MostWork(before_weight, problem_.microbatches, room_))}};
    if (own_weights_) tails.push_back({0, 0});

    const double total = problem_.microbatches * (forwards + backwards);
    double bound = 0;
    for (const Cut& head : heads) {
      for (const Cut& tail : tails) {
        // With work left between them, the first cut is the earlier.
        const double between = total - head.work - tail.work;
        if (between <= 1e-9 * total) continue;
        bound = std::max(bound, head.distance + between + tail.distance);
      }
    }
    return bound;
  }

  // A stage has room for only so many microbatches, and each stays for at
  // least its round trip. Over a rank, that is Little's law.
  double FromTurnover() const {
    const int m = problem_.microbatches;
    const double alone = finish_ - start_;
    double bound = alone;
    double memory_time = 0;
    for (int stage : stages_) {
      const int f = ForwardJob(stage);
      const int i = InputJob(stage);
      const double trip = End(i) - jobs_[f].earliest;
      bound = std::max(bound, alone + ((m - 1) * std::max(Time(f), Time(i))));
      if (std::isinf(room_) || Held(f) <= 0) continue;
      memory_time += m * Held(f) * trip;
      if (own_weights_) memory_time += m * Held(i) * Time(WeightJob(stage));
      // A microbatch that this stage holds, the earlier stages hold too.
      double held = 0;
      for (int other : stages_) {
        if (other <= stage) held += Held(ForwardJob(other));
      }
      const double at_once = std::max(1.0, std::floor((room_ / held) + 1e-9));
      bound = std::max(bound, alone + (std::floor((m - 1) / at_once) * trip));
    }
    if (memory_time > 0 && room_ > 0) {
      const double head = jobs_[ForwardJob(stages_.front())].earliest - start_;
      bound = std::max(bound, head + (memory_time / room_));
    }
    return bound;
  }

  const Problem& problem_;
  const std::vector<Job>& jobs_;
  const std::vector<int>& stages_;
  double start_;
  double finish_;
  bool own_weights_;
  double room_;
};

}  // namespace

double LowerBound(const Problem& problem) {
  return std::ranges::max(RankBounds(problem));
}

std::vector<double> RankBounds(const Problem& problem) {
  const std::vector<Job>& jobs = problem.jobs;
  const auto end = [&](int job) { return jobs[job].earliest + jobs[job].time; };
  const bool step = problem.objective == Objective::kStep;
  std::vector<double> bounds(problem.num_ranks());
  double finish = end(WeightJob(0));
  for (int stage = 0; stage < problem.num_stages(); ++stage) {
    // The step also waits for the W of every stage that a gradient passes.
    if (step) finish = std::max(finish, end(WeightJob(stage)));
    const int rank = problem.placement[stage];
    if (problem.stages[rank].front() != stage) continue;
    bounds[rank] = RankBound(problem, rank, 0, finish, step).Value() +
                   problem.updates[problem.placement[0]];
    if (step) continue;
    const RankBound own_span(problem, rank, jobs[ForwardJob(stage)].earliest,
                             end(WeightJob(stage)), /*own_weights=*/true);
    bounds[rank] =
        std::max(bounds[rank], own_span.Value() + problem.updates[rank]);
  }
  return bounds;
}

}  // namespace pipeloom::tuner

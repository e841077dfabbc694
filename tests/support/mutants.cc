#include "tests/support/mutants.h"

#include <algorithm>
#include <random>
#include <set>
#include <utility>
#include <vector>

namespace pipeloom::test {
namespace {

// The standard's distributions differ between libraries; its engines do not.
int Below(std::mt19937& random, int bound) {
  return static_cast<int>(random() % bound);
}

template <typename T>
T TakeAny(std::mt19937& random, std::vector<T>& items) {
  std::swap(items[Below(random, items.size())], items.back());
  const T item = items.back();
  items.pop_back();
  return item;
}

// Fills the rows from one random order of all compute and all messages.
class Player {
 public:
  Player(Schedule& schedule, std::mt19937& random, bool backward, bool messages)
      : schedule_(schedule),
        random_(random),
        graph_(schedule),
        backward_(backward),
        messages_(messages) {}

  void Play() {
    for (int m = 0; m < schedule_.num_microbatches; ++m)
      ready_.push_back(Action::F(0, m));
    while (!ready_.empty()) {
      const Action action = TakeAny(random_, ready_);
      if (IsSend(action.kind)) {
        Append(action);
        Append(Action::Recv(action.message()));
        Deliver(action.message());
        continue;
      }
      const Action whole = MaybePair(action);
      Append(whole);
      ForEachPart(whole, [&](const Action& part) { Finish(part); });
    }
  }

 private:
  int RankOf(int stage) const { return schedule_.placement[stage]; }
  void Append(const Action& action) {
    schedule_.rows[RankOf(action.stage)].push_back(action);
  }

  Action MaybePair(const Action& action) {
    if (action.kind != ActionKind::kForward || Below(random_, 3) != 0)
      return action;
    const auto other = std::ranges::find_if(ready_, [&](const Action& a) {
      return (a.kind == ActionKind::kBackward ||
              a.kind == ActionKind::kBackwardInput) &&
             RankOf(a.stage) == RankOf(action.stage);
    });
    if (other == ready_.end()) return action;
    const Action pair = Action::Overlap(action, *other);
    ready_.erase(other);
    return pair;
  }

  Action AnyBackward(int stage, int microbatch) {
    return (Below(random_, 2) == 0 ? Action::B : Action::I)(stage, microbatch);
  }

  void Finish(const Action& part) {
    if (part.kind == ActionKind::kBackwardInput)
      ready_.push_back(Action::W(part.stage, part.microbatch));
    if (part.kind == ActionKind::kForward && backward_ &&
        part.stage == schedule_.num_stages() - 1) {
      ready_.push_back(AnyBackward(part.stage, part.microbatch));
    }
    graph_.ForEachOutput(part, [&](const Message& output) {
      if (messages_ && RankOf(output.source) != RankOf(output.destination)) {
        ready_.push_back(Action::Send(output));
      } else {
        Deliver(output);
      }
    });
  }

  void Deliver(const Message& message) {
    delivered_.insert(message);
    const Action consumer =
        message.is_forward()
            ? Action::F(message.destination, message.microbatch)
            : AnyBackward(message.destination, message.microbatch);
    bool fed = true;
    graph_.ForEachInput(consumer, [&](const Message& input) {
      fed &= delivered_.contains(input);
    });
    if (fed) ready_.push_back(consumer);
  }

  Schedule& schedule_;
  std::mt19937& random_;
  const StageGraph graph_;
  const bool backward_;
  const bool messages_;
  std::vector<Action> ready_;
  std::set<Message> delivered_;
};

}  // namespace

Schedule RandomSchedule(std::mt19937& random,
                        const RandomScheduleOptions& options) {
  const int ranks = Below(random, 12) == 0 ? 1 : 2 + Below(random, 3);
  Schedule schedule{.num_microbatches = 1 + Below(random, 4)};
  schedule.rows.resize(ranks);
  std::vector<int> homes(ranks + Below(random, 3));
  for (int i = 0; i < homes.size(); ++i)
    homes[i] = i < ranks ? i : Below(random, ranks);
  while (!homes.empty()) schedule.placement.push_back(TakeAny(random, homes));
  const int stages = schedule.num_stages();
  if (options.skips && Below(random, 4) == 0) {
    for (int source = 0; source < stages; ++source) {
      for (int destination = source + 2; destination < stages; ++destination) {
        if (Below(random, 3) == 0)
          schedule.skips.push_back({source, destination});
      }
    }
  }
  const bool backward = !options.forward_only || Below(random, 12) != 0;
  Player(schedule, random, backward, Below(random, 4) != 0).Play();
  if (!options.sharding || Below(random, 4) != 0) return schedule;
  for (int stage = 0; stage < stages; ++stage) {
    std::vector<Action>& row = schedule.rows[schedule.placement[stage]];
    row.insert(row.begin(), Action::Sharding(ActionKind::kUnshard, stage));
    if (backward)
      row.push_back(Action::Sharding(ActionKind::kReduceGrad, stage));
    row.push_back(Action::Sharding(ActionKind::kReshard, stage));
  }
  return schedule;
}

Schedule Mutate(Schedule schedule, std::mt19937& random) {
  std::vector<Action>& row = schedule.rows[Below(random, schedule.num_ranks())];
  if (row.empty()) return schedule;
  const int size = static_cast<int>(row.size());
  const int from = Below(random, size);
  // Mostly close by, since far moves are nearly always plain faults of order.
  const int reach = Below(random, 4) == 0 ? size : 2;
  const int to =
      std::clamp(from - reach + Below(random, 2 * reach + 1), 0, size - 1);
  const Action action = row[from];
  const int choice = Below(random, 24);
  if (choice < 12) {
    row.erase(row.begin() + from);
    row.insert(row.begin() + to, action);
  } else if (choice < 19) {
    std::swap(row[from], row[to]);
  } else if (choice == 19) {
    row.erase(row.begin() + from);
  } else if (choice == 20) {
    row.insert(row.begin() + to, action);
  } else if (choice == 21) {
    row.erase(row.begin() + from);
    std::vector<Action>& other =
        schedule.rows[Below(random, schedule.num_ranks())];
    other.insert(other.begin() + Below(random, other.size() + 1), action);
  } else if (choice == 22 && !IsSharding(action.kind)) {
    row[from].microbatch = Below(random, schedule.num_microbatches + 1);
  } else {
    row[from].stage = Below(random, schedule.num_stages() + 1);
    if (IsMessage(action.kind))
      row[from].other_stage += row[from].stage - action.stage;
  }
  return schedule;
}

Schedule Mutant(int seed, const RandomScheduleOptions& options) {
  std::mt19937 random(seed);
  Schedule schedule = RandomSchedule(random, options);
  const int mutations = Below(random, 2) == 0 ? 1 : 2 + Below(random, 2);
  for (int i = 0; i < mutations; ++i)
    schedule = Mutate(std::move(schedule), random);
  return schedule;
}

}  // namespace pipeloom::test

// The simulator against a clock that ticks, on schedules that hold their
// messages in random safe orders.

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <optional>
#include <random>
#include <vector>

#include "pipeloom/ir/simulator.h"
#include "tests/ir/interpreter.h"
#include "tests/support/mutants.h"
#include "tests/support/status.h"

namespace pipeloom::test {
namespace {

// Takes whole numbers as times, and shares only Schedule and Costs with the
// simulator.
class Ticker {
 public:
  Ticker(const Schedule& schedule, const Costs& costs, Queues queues)
      : schedule_(schedule), costs_(costs), queues_(queues) {
    for (const std::vector<Action>& row : schedule.rows)
      starts_.emplace_back(row.size());
  }

  // When each compute action starts, and each message leaves.
  std::vector<std::vector<std::optional<double>>> Run() {
    for (; !IsDone() && now_ < 10'000; ++now_) {
      for (bool moved = true; moved;) {
        moved = false;
        for (int rank = 0; rank < schedule_.num_ranks(); ++rank) {
          for (int index = 0; index < starts_[rank].size(); ++index)
            moved |= TryToStart({rank, index});
        }
      }
    }
    return starts_;
  }

 private:
  std::optional<double>& Start(ActionRef at) {
    return starts_[at.rank][at.index];
  }

  bool IsDone() const {
    for (int rank = 0; rank < schedule_.num_ranks(); ++rank) {
      for (int index = 0; index < starts_[rank].size(); ++index) {
        if (!starts_[rank][index] &&
            !IsSharding(schedule_.rows[rank][index].kind))
          return false;
      }
    }
    return true;
  }

  ActionRef Find(const Action& action) const {
    const int rank = schedule_.placement[action.stage];
    const std::vector<Action>& row = schedule_.rows[rank];
    return {rank,
            static_cast<int>(std::ranges::find(row, action) - row.begin())};
  }

  bool SharesQueue(const Action& a, const Action& b) const {
    const bool same_peer = schedule_.placement[a.other_stage] ==
                           schedule_.placement[b.other_stage];
    const bool same_way = a.message().is_forward() == b.message().is_forward();
    return queues_ == Queues::kRank ||
           (queues_ == Queues::kPair && same_peer) ||
           (queues_ == Queues::kDirection && same_peer && same_way);
  }

  // Whether `input` is a receive of something that `compute` reads.
  static bool Reads(const Action& compute, const Action& input) {
    bool reads = false;
    ForEachPart(compute, [&](const Action& part) {
      const ActionKind wanted = part.kind == ActionKind::kForward
                                    ? ActionKind::kRecvForward
                                    : ActionKind::kRecvBackward;
      reads |= part.kind != ActionKind::kBackwardWeight &&
               input.kind == wanted && input.stage == part.stage &&
               input.microbatch == part.microbatch;
    });
    return reads;
  }

  bool IsReady(ActionRef at) {
    const Action& action = schedule_.at(at);
    for (ActionRef before = {at.rank, 0}; before.index < at.index;
         ++before.index) {
      const Action& earlier = schedule_.at(before);
      const double start = Start(before).value_or(1e9);
      if (IsCompute(earlier.kind)) {
        if (now_ < start + (IsRecv(action.kind) ? 0 : costs_.Duration(earlier)))
          return false;
      } else if (IsMessage(earlier.kind) && IsMessage(action.kind)) {
        if (SharesQueue(earlier, action) && now_ < start) return false;
      } else if (Reads(action, earlier) && now_ < start + costs_.comm) {
        return false;
      }
    }
    return true;
  }

  bool TryToStart(ActionRef at) {
    const Action& action = schedule_.at(at);
    if (Start(at) || IsSharding(action.kind) || IsRecv(action.kind) ||
        !IsReady(at))
      return false;
    if (IsSend(action.kind)) {
      const ActionRef receive = Find(Action::Recv(action.message()));
      if (!IsReady(receive)) return false;
      Start(receive) = now_;
    }
    Start(at) = now_;
    return true;
  }

  const Schedule& schedule_;
  const Costs& costs_;
  const Queues queues_;
  std::vector<std::vector<std::optional<double>>> starts_;
  double now_ = 0;
};

std::optional<Queues> StrictestSafe(const Schedule& schedule) {
  for (const Queues queues : kAllQueues) {
    if (Interpreter(schedule, queues).Run() == Outcome::kFinishes)
      return queues;
  }
  return std::nullopt;
}

// Moves messages about, for as long as some model stays safe.
Schedule Shuffled(Schedule schedule, std::mt19937& random) {
  for (int move = 0; move < 12; ++move) {
    Schedule moved = schedule;
    std::vector<Action>& row = moved.rows[random() % moved.rows.size()];
    const size_t from = random() % row.size();
    const Action action = row[from];
    if (!IsMessage(action.kind)) continue;
    row.erase(row.begin() + static_cast<int>(from));
    row.insert(row.begin() + static_cast<int>(random() % (row.size() + 1)),
               action);
    if (StrictestSafe(moved)) schedule = moved;
  }
  return schedule;
}

TEST(TimingTest, EqualsTheTickerOnRandomSafeOrders) {
  std::map<Queues, int> cases;
  int held_up = 0;
  for (int seed = 0; seed < 400; ++seed) {
    std::mt19937 random(seed);
    const Schedule schedule = Shuffled(RandomSchedule(random), random);
    if (!HasMessages(schedule)) continue;
    const auto times = [&] {
      std::vector<double> values(schedule.num_stages());
      for (double& value : values) value = static_cast<double>(random() % 4);
      return values;
    };
    const Costs costs = {times(), times(), times(),
                         static_cast<double>(random() % 3)};
    const Queues queues = StrictestSafe(schedule).value();
    const Timeline timeline = Must(Simulate(schedule, costs));
    const auto starts = Ticker(schedule, costs, queues).Run();
    for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
      for (int index = 0; index < starts[rank].size(); ++index) {
        if (IsSharding(schedule.rows[rank][index].kind)) continue;
        ASSERT_EQ(timeline.rows[rank][index].start, starts[rank][index])
            << "seed " << seed << ", " << schedule.rows[rank][index];
      }
    }
    ++cases[queues];
    held_up +=
        timeline.step > Must(Simulate(WithoutMessages(schedule), costs)).step;
  }
  EXPECT_EQ(cases.size(), std::size(kAllQueues));
  EXPECT_GT(held_up, 30);
}

}  // namespace
}  // namespace pipeloom::test

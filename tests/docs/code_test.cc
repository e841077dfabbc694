// The manual's C++ samples that need no libtorch. manual_test.py checks that
// the pages show them as they are here.

#include <gtest/gtest.h>

#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "pipeloom/ir/simulator.h"
#include "pipeloom/ir/validate.h"
#include "pipeloom/lowering/lower.h"
#include "pipeloom/schedules/generate.h"
#include "pipeloom/schedules/registry.h"
#include "pipeloom/schedules/row_builder.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"

namespace pipeloom {
namespace {

using test::FailsWith;
using test::Must;

// The samples name files as from the root of a checkout.
class InCheckout : public testing::Environment {
  void SetUp() override { std::filesystem::current_path(test::SourceDir()); }
};
[[maybe_unused]] const auto* const kInCheckout =
    testing::AddGlobalTestEnvironment(new InCheckout);

TEST(SchedulesTest, ProductionScheduleIsSafeAndFits) {
  const pipeloom::Validation result = pipeloom::ValidateFile(
      "examples/schedules/1f1b.csv", {.expect = {.ranks = 2, .microbatches = 4},
                                      .max_memory = 2,
                                      .max_bubble = 0.2});
  EXPECT_TRUE(result.valid()) << result;
}

Schedule OneAtATime(const ScheduleSize& size) {
  return BuildSchedule(size, Placement::kLoop, [&](int, RowBuilder& row) {
    for (int i = 0; i < size.microbatches; ++i) {
      row.Forward();
      row.Backward();
    }
  });
}

absl::Status AddOneAtATime() {
  return Registry::Global().Add(
      {.name = "one-at-a-time", .generate = OneAtATime});
}

TEST(SamplesTest, TheGeneratorGetsAName) {
  ASSERT_OK(AddOneAtATime());
  const Schedule schedule = Must(LoadSchedule("one-at-a-time:p=2,m=3"));
  EXPECT_OK(Lower(schedule));
  EXPECT_EQ(Must(Simulate(schedule)).step, 18);
}

TEST(SamplesTest, TheSelectorChoosesOnlyForFewMicrobatches) {
  Registry::Global().AddSelector(
      [](const ScheduleRequest& request) -> std::optional<std::string> {
        if (request.size.microbatches < 4) return "gpipe";
        return std::nullopt;
      });

  EXPECT_EQ(Must(LoadSchedule("auto:p=2,m=3")).name, "gpipe:p=2,m=3");
  EXPECT_NE(Must(LoadSchedule("auto:p=2,m=4")).name, "gpipe:p=2,m=4");
}

Schedule SplitBackwards(Schedule schedule) {
  for (std::vector<Action>& row : schedule.rows) {
    for (const Action& action : std::exchange(row, {})) {
      if (action.kind == ActionKind::kBackward) {
        row.push_back(Action::I(action.stage, action.microbatch));
        row.push_back(Action::W(action.stage, action.microbatch));
      } else {
        row.push_back(action);
      }
    }
  }
  return schedule;
}

TEST(SamplesTest, ThePassShortensTheStepAndAWrongOneIsRefused) {
  const Schedule before = Must(LoadSchedule("1f1b:p=4,m=8"));
  Schedule after = SplitBackwards(before);
  EXPECT_OK(Lower(after));
  EXPECT_LT(Must(Simulate(after)).step, Must(Simulate(before)).step);
  after.rows[0].pop_back();
  EXPECT_THAT(Lower(after), FailsWith("0W7"));
}

}  // namespace
}  // namespace pipeloom

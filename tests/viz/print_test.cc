// What only a caller of the library can hand to the printers: names that no
// reader has cleaned, and values that no file can hold.

#include "pipeloom/viz/print.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <string>
#include <vector>

#include "pipeloom/lowering/place_messages.h"
#include "pipeloom/schedules/generate.h"
#include "pipeloom/viz/diff.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"

namespace pipeloom {
namespace {

using test::Must;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

constexpr OutputFormat kPictures[] = {OutputFormat::kText, OutputFormat::kDot,
                                      OutputFormat::kSvg, OutputFormat::kHtml,
                                      OutputFormat::kPerfetto};

TEST(PrintScheduleTest, ANameStaysText) {
  Schedule schedule = Must(LoadSchedule("1f1b:p=2,m=2"));
  schedule.name = "one\ntwo\x1b\xff</script>\"three";
  const auto safe = AllOf(HasSubstr("three"), Not(HasSubstr("one\n")),
                          Not(HasSubstr("\x1b")), Not(HasSubstr("\xff")));
  for (const OutputFormat format : kPictures) {
    SCOPED_TRACE(ToString(format));
    const std::string picture = Must(PrintSchedule(schedule, {format}));
    EXPECT_THAT(picture, safe);
    if (format != OutputFormat::kText) {
      EXPECT_THAT(picture, Not(HasSubstr(">\"three")));
    }
  }
  const ScheduleDiff diff =
      Must(DiffSchedules(schedule, Must(LoadSchedule("gpipe:p=2,m=2"))));
  for (const OutputFormat format :
       {OutputFormat::kText, OutputFormat::kJson, OutputFormat::kHtml}) {
    EXPECT_THAT(Must(PrintDiff(diff, {format})), safe);
  }
}

// Overwrites one number of `schedule`, or drops an action.
void Damage(Schedule& schedule, std::mt19937& random) {
  std::vector<Action>& row = schedule.rows[random() % schedule.rows.size()];
  Action& action = row[random() % row.size()];
  int* const numbers[] = {
      &action.stage,
      &action.microbatch,
      &action.other_stage,
      &action.other_microbatch,
      &schedule.num_microbatches,
      &schedule.placement[random() % schedule.num_stages()]};
  constexpr int kValues[] = {-2, -1, 0, 1, 2, 3, 5, 2'000'000'000};
  const int value = kValues[random() % std::size(kValues)];
  switch (random() % 5) {
    case 0:
      action.kind = static_cast<ActionKind>(random() % 13);
      break;
    case 1:
      row.erase(row.begin() + (&action - row.data()));
      break;
    case 2:
      schedule.skips.push_back({action.stage, value});
      break;
    default:
      *numbers[random() % std::size(numbers)] = value;
  }
}

TEST(PrintScheduleTest, DrawsOrRefusesAnyValue) {
  const Schedule valid =
      Must(PlaceMessages(Must(LoadSchedule("dualpipe-v:p=2,m=4"))));
  const Costs costs{.forward = {1, 2, 0, 4}};
  int drawn = 0;
  const int seeds = test::Seeds(300);
  for (int seed = 0; seed < seeds; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Schedule schedule = seed % 2 == 0 ? valid : WithoutMessages(valid);
    for (int i = 0; i <= seed % 3; ++i) Damage(schedule, random);
    for (const OutputFormat format : kPictures) {
      const absl::StatusOr<std::string> picture =
          PrintSchedule(schedule, {.format = format, .costs = costs});
      EXPECT_TRUE(picture.ok() || absl::IsFailedPrecondition(picture.status()))
          << picture.status();
      drawn += picture.ok() ? 1 : 0;
    }
    const ScheduleDiff diff = Must(DiffSchedules(valid, schedule));
    EXPECT_THAT(Must(PrintDiff(diff)), HasSubstr(diff.equal ? "equal" : "+++"));
    PrintDiff(diff, {OutputFormat::kHtml}).IgnoreError();
  }
  EXPECT_GT(drawn, 4 * seeds);
}

}  // namespace
}  // namespace pipeloom

#include "pipeloom/ir/validate.h"

#include <gtest/gtest.h>

#include <string>

#include "tests/support/environment.h"

namespace {

std::string Checked(const std::string& name) {
  return pipeloom::test::SourceDir() / "examples/schedules" / name;
}

TEST(SchedulesTest, ProductionScheduleIsSafeAndFits) {
  const pipeloom::Validation result = pipeloom::ValidateFile(
      Checked("1f1b.csv"), {.expect = {.ranks = 2, .microbatches = 4},
                            .max_memory = 2,
                            .max_bubble = 0.2});
  EXPECT_TRUE(result.valid()) << result;
}

TEST(SchedulesTest, AFailureSaysWhereAndWhy) {
  const pipeloom::Validation result =
      pipeloom::ValidateFile(Checked("both_send_first.csv"));
  EXPECT_EQ(result.verdict, pipeloom::Verdict::kInvalid);
  ASSERT_EQ(result.findings.size(), 1);
  EXPECT_EQ(result.findings[0].diagnostic.code,
            pipeloom::DiagnosticCode::kDeadlock);
  EXPECT_EQ(result.findings[0].location.action, "0SEND_F1");
  EXPECT_EQ(result.findings[0].location.column, 18);
  EXPECT_NE(testing::PrintToString(result).find("rank 1 is stuck at 1SEND_B0"),
            std::string::npos);
}

TEST(SchedulesTest, ASenselessBudgetPassesNothing) {
  EXPECT_EQ(
      pipeloom::ValidateFile(Checked("1f1b.csv"), {.max_bubble = 20}).verdict,
      pipeloom::Verdict::kUnchecked);
}

}  // namespace

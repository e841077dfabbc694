// Every schedule trains like the unpipelined model, on every host transport.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <string>

#include "absl/strings/str_cat.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/schedules/registry.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"
#include "tests/torch_support/scenario.h"

namespace pipeloom::test {
namespace {

Scenario Named(const Generator& generator, int ranks, int microbatches) {
  Scenario scenario = DefaultScenario(
      absl::StrCat(generator.name, ":p=", ranks, ",m=", microbatches));
  for (Op& op : scenario.ops)
    op.options.return_outputs = generator.forward_only;
  return scenario;
}

TEST(SchedulesTest, EveryNameMatchesInProcess) {
  for (const Generator* generator : Registry::Global().List()) {
    for (int ranks : {1, 2, 3, 4}) {
      for (int microbatches : {1, 2 * ranks + 1})
        EXPECT_TRUE(MatchesUnpipelined(Named(*generator, ranks, microbatches)));
    }
  }
}

TEST(SchedulesTest, EveryNameMatchesOnGloo) {
  for (const Generator* generator : Registry::Global().List()) {
    for (int ranks : {2, 3})
      EXPECT_TRUE(MatchesUnpipelined(Named(*generator, ranks, 2 * ranks),
                                     GlooCluster()));
  }
}

TEST(SchedulesTest, TheHarnessNoticesAWrongGradient) {
  Scenario scenario = DefaultScenario("1f1b:p=2,m=2");
  const Outcome expected = RunUnpipelined(scenario);
  scenario.ops[2].options.loss_scale = 1.001;
  EXPECT_FALSE(Agree(RunPipelined(scenario, LocalCluster()), expected));
}

TEST(SchedulesTest, PyTorchFilesRunIfValidAndAreRefusedIfNot) {
  if (!PyTorchSchedules()) GTEST_SKIP() << "the build has no PyTorch";
  std::vector folders = {*PyTorchSchedules()};
  if (ReferenceData()) folders.push_back(*ReferenceData() / "public");
  for (const auto& folder : folders) {
    for (const auto& file : std::filesystem::directory_iterator(folder)) {
      const Scenario scenario = DefaultScenario(file.path());
      if (Verify(scenario.schedule).ok()) {
        EXPECT_TRUE(MatchesUnpipelined(scenario));
      } else {
        EXPECT_THAT(RunPipelined(scenario, LocalCluster()).statuses,
                    testing::Each(FailsWith("--reorder")))
            << file;
      }
    }
  }
}

}  // namespace
}  // namespace pipeloom::test

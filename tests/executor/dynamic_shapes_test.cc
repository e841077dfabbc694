// Receives whose shapes travel, on a host transport, when a peer is late.

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <chrono>
#include <future>
#include <memory>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "pipeloom/executor/transports/local.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"
#include "tests/torch_support/scenario.h"
#include "tests/torch_support/small_job.h"

namespace pipeloom::test {
namespace {

TEST(DynamicShapesTest, ARankComputesWhileShapesThatItNeedsLaterAreLate) {
  std::promise<void> reached;
  std::future<void> second_stage = reached.get_future();
  // 0F2 does not end until 1F1 has run.
  const auto edit = [&](at::Tensor y, const StageContext& context) {
    if (context.stage == 1 && context.microbatch == 1) reached.set_value();
    if (context.stage == 0 && context.microbatch == 2) {
      EXPECT_EQ(second_stage.wait_for(std::chrono::seconds(60)),
                std::future_status::ready);
    }
    return y;
  };
  // At these costs, the Plan receives microbatch 2 before 1F1.
  const Costs costs = {.forward = std::vector<double>{1, 10}};
  EXPECT_OK(RunLocalRanks(2, [&](const std::shared_ptr<Transport>& transport) {
    return SmallRank("gpipe:p=2,m=3",
                     {.transport = transport,
                      .shapes = Shapes::kDynamic,
                      .costs = costs},
                     edit)
        .Steps(1);
  }));
}

TEST(DynamicShapesTest, AnyCostsAndDelaysGiveTheReference) {
  const std::string names[] = {"1f1b", "gpipe",  "interleaved",
                               "zb-v", "v-half", "dualpipe-v"};
  for (int seed = 0; seed < Seeds(24); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const int ranks = 2 + random() % 3;
    Scenario scenario = DefaultScenario(
        absl::StrCat(names[seed % 6], ":p=", ranks, ",m=", 2 * ranks));
    const int stages = scenario.schedule.num_stages();
    std::vector<double> forward(stages);
    for (double& cost : forward) cost = 1 + random() % 8;
    scenario.options.costs.forward = forward;
    scenario.options.shapes = Shapes::kDynamic;
    scenario.options.share_loss = seed % 2 == 0;
    scenario.on_start = [seed](Executor& executor) {
      const auto delays = std::make_shared<std::mt19937>(
          8 * seed + executor.transport().rank());
      executor.hooks().AddPre([delays](const HookEvent&) {
        if ((*delays)() % 8 == 0)
          std::this_thread::sleep_for(std::chrono::microseconds(300));
        return absl::OkStatus();
      });
    };
    EXPECT_TRUE(MatchesUnpipelined(scenario));
  }
}

}  // namespace
}  // namespace pipeloom::test

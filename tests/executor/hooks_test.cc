#include "pipeloom/executor/hooks.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "tests/support/status.h"
#include "tests/torch_support/scenario.h"

namespace pipeloom::test {
namespace {

using ::testing::Each;

TEST(HooksTest, AHookMayRemoveItselfOrAnotherAndAddOne) {
  Hooks hooks;
  std::string log;
  const auto note = [&](char name) {
    return [&log, name](const HookEvent&) {
      log += name;
      return absl::OkStatus();
    };
  };
  HookHandle first;
  HookHandle second;
  first = hooks.AddPre([&](const HookEvent& event) {
    first.Remove();
    second.Remove();
    hooks.AddPre(note('d'));
    return note('a')(event);
  });
  second = hooks.AddPre(note('b'));
  hooks.AddPre(note('c'));
  EXPECT_OK(hooks.RunPre({}));
  EXPECT_OK(hooks.RunPre({}));
  EXPECT_EQ(log, "accd");
}

TEST(HooksTest, AHandleMayBeUsedTwiceAndOutliveItsHooks) {
  HookHandle kept;
  {
    Hooks hooks;
    const HookHandle handle =
        hooks.AddPost([](const HookEvent&) { return absl::OkStatus(); });
    EXPECT_FALSE(hooks.empty());
    handle.Remove();
    handle.Remove();
    EXPECT_TRUE(hooks.empty());
    kept = hooks.AddAbort([](const absl::Status&) {});
  }
  kept.Remove();
}

// The second step's events on rank 1, as "(" for a pre hook and ")" for a post.
std::string SecondStepOfRankOne(const Cluster& cluster) {
  Scenario scenario = DefaultScenario("zb-h1:p=2,m=1");
  std::vector<std::string> log;
  std::vector<uint64_t> open;
  std::set<uint64_t> ids;
  scenario.on_start = [&](Executor& executor) {
    if (executor.transport().rank() != 1) return;
    executor.hooks().AddPre([&](const HookEvent& event) {
      EXPECT_TRUE(ids.insert(event.id).second);
      open.push_back(event.id);
      if (event.step != 1) return absl::OkStatus();
      constexpr const char* kNames[] = {"step", "", "post ", "reduce ",
                                        "wait "};
      std::string text = absl::StrCat(
          "(", kNames[static_cast<int>(event.kind)],
          event.kind == HookKind::kStep ? "" : ToString(event.action));
      if (event.peer != kNone)
        absl::StrAppend(
            &text, " peer ", event.peer, " ",
            c10::str(event.tensors[0].dtype(), event.tensors[0].sizes()));
      log.push_back(text);
      return absl::OkStatus();
    });
    executor.hooks().AddPost([&](const HookEvent& event) {
      EXPECT_EQ(event.id, open.back());
      open.pop_back();
      if (event.step == 1)
        log.emplace_back(event.finished ? " finished)" : " enqueued)");
      return absl::OkStatus();
    });
  };
  EXPECT_TRUE(MatchesUnpipelined(scenario, cluster));
  return absl::StrJoin(log, "");
}

TEST(HooksTest, EventsPairUpAndDescribeTheWork) {
  const std::string on_host =
      "(step"
      "(post 1RECV_F0 peer 0 double[2, 4] enqueued)(wait 1RECV_F0 peer 0 "
      "double[2, 4] finished)"
      "(1F0 finished)(1I0 finished)(post 1SEND_B0 peer 0 double[2, 4] "
      "enqueued)(1W0 finished)"
      "(wait 1SEND_B0 peer 0 double[2, 4] finished) finished)";
  EXPECT_EQ(SecondStepOfRankOne(LocalCluster()), on_host);
  EXPECT_EQ(SecondStepOfRankOne(SimCluster(2, 0)),
            absl::StrReplaceAll(on_host, {{"finished", "enqueued"}}));
}

TEST(HooksTest, AnErrorOrAnExceptionFailsTheStepAndAbortHooksRunOnce) {
  for (const bool throws : {false, true}) {
    Scenario scenario = DefaultScenario("1f1b:p=3,m=2");
    std::latch registered(3);
    std::atomic<int> aborts = 0;
    scenario.on_start = [&](Executor& executor) {
      executor.hooks().AddPost([=](const HookEvent& event) {
        if (event.kind != HookKind::kCompute || event.action != Action::B(1, 1))
          return absl::OkStatus();
        return throws ? throw std::runtime_error("not today")
                      : absl::DataLossError("not today");
      });
      executor.hooks().AddAbort([&](const absl::Status&) {
        executor.Abort(absl::CancelledError("again"));
        throw std::runtime_error("ignored");
      });
      executor.hooks().AddAbort([&](const absl::Status& reason) {
        EXPECT_THAT(reason, FailsWith("not today"));
        ++aborts;
      });
      registered.arrive_and_wait();
    };
    EXPECT_THAT(
        RunPipelined(scenario, LocalCluster()).statuses,
        Each(FailsWith(
            "1B1 (stage 1, microbatch 1): a post hook failed: not today")));
    EXPECT_EQ(aborts, 3);
  }
}

}  // namespace
}  // namespace pipeloom::test

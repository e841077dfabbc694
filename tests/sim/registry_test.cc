// Choosing a transport by name or by device, and loading plug-ins.

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstdlib>
#include <string>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <vector>

#include "executor/src/startup/devices.h"
#include "pipeloom/executor/transport_registry.h"
#include "pipeloom/executor/transports/nccl_api.h"
#include "pipeloom/sim/machine.h"
#include "tests/support/status.h"
#include "tests/torch_support/scenario.h"

namespace pipeloom::test {
namespace {

using testing::AllOf;

// Found by its name, since this program has it loaded already.
constexpr char kSimLibrary[] = "libpipeloom_sim.so";

World Alone() { return {.store = c10::make_intrusive<c10d::HashStore>()}; }

// Expects the registry to make transports called `made`.
Cluster ClusterFrom(const TransportOptions& options, const std::string& made) {
  return {[=](const std::vector<int>& ranks) {
    const auto store = c10::make_intrusive<c10d::HashStore>();
    Transports ends(ranks.size());
    OnThreads(static_cast<int>(ranks.size()), [&](int index) {
      TransportOptions mine = options;
      mine.world = {store, ranks[index], /*size=*/4,
                    /*local_rank=*/ranks[index]};
      mine.ranks = ranks;
      ends[index] = Must(MakeTransport(mine));
      EXPECT_EQ(ends[index]->name(), made);
    });
    return ends;
  }};
}

Scenario TwoPipelines() {
  Scenario scenario = DefaultScenario("1f1b:p=2,m=2");
  scenario.replicas = 2;
  scenario.ops = ThreeSteps(4, 2);
  return scenario;
}

TEST(RegistryTest, BuiltInTransportsTrain) {
  EXPECT_TRUE(
      MatchesUnpipelined(TwoPipelines(), ClusterFrom({"local"}, "local")));
  EXPECT_TRUE(MatchesUnpipelined(TwoPipelines(),
                                 ClusterFrom({.device = c10::kCPU}, "gloo")));
}

TEST(RegistryTest, ADevicePlugInTrainsByNameAndByTheStagesDevice) {
  ASSERT_OK(LoadPlugin(kSimLibrary));
  ASSERT_OK(LoadPlugin(kSimLibrary));
  EXPECT_EQ(Must(CountDevices(c10::kPrivateUse1)), sim::kNumDevices);
  const std::vector<Stage> stages = {
      {.parameters = {at::ones({1}, c10::Device("sim:3"))}}};
  const c10::Device device = Must(DeviceOf(stages));
  EXPECT_EQ(Must(MakeTransport({.device = device, .world = Alone()}))->device(),
            device);
  EXPECT_TRUE(MatchesUnpipelined(
      TwoPipelines(), ClusterFrom({.device = device.type()}, "nccl")));
  EXPECT_TRUE(
      MatchesUnpipelined(TwoPipelines(), ClusterFrom({"sim-c10d"}, "sim")));
  EXPECT_OK(sim::PluginMachine().Check());
  EXPECT_THAT(
      MakeTransport({.device = c10::Device("sim:99"), .world = Alone()}),
      FailsWith("there is no sim:99"));
}

TEST(RegistryTest, ARefusalSaysWhyAndListsWhatThereIs) {
  const auto lists =
      AllOf(FailsWith("local on cpu"), FailsWith("nccl on cuda"));
  EXPECT_THAT(MakeTransport({"mpi"}),
              AllOf(FailsWith("no transport \"mpi\""), lists));
  EXPECT_THAT(MakeTransport({"nccl", c10::kCPU}),
              AllOf(FailsWith("no transport \"nccl\" for cpu"), lists));
  EXPECT_THAT(MakeTransport({.device = c10::kXPU}),
              AllOf(FailsWith("no transport for xpu"), lists));
  EXPECT_THAT(MakeTransport({}),
              AllOf(FailsWith("give a transport's name"), lists));
}

TEST(RegistryTest, NcclWithoutAGpuSaysSo) {
  if (SystemNcclApi().ok()) GTEST_SKIP() << "this machine has a GPU";
  EXPECT_THAT(SystemNcclApi(),
              testing::AnyOf(FailsWith("cudaGetDeviceCount failed"),
                             FailsWith("built without NCCL")));
  EXPECT_THAT(MakeTransport({"nccl"}),
              FailsWith("\"nccl\" is unavailable: the device type cuda"));
}

TEST(RegistryTest, AFactorysFaultsBecomeErrors) {
  const auto throws = [](const TransportSetup&) -> std::shared_ptr<Transport> {
    throw std::runtime_error("no cable");
  };
  ASSERT_OK(RegisterTransport({.name = "throws", .make = throws}));
  ASSERT_OK(RegisterTransport(
      {.name = "null", .make = [](auto&) { return nullptr; }}));
  ASSERT_OK(RegisterTransport({.name = "absent", .make = throws, .check = [] {
                                 return absl::UnavailableError("no card");
                               }}));
  EXPECT_THAT(MakeTransport({.name = "throws", .world = Alone()}),
              FailsWith("no cable"));
  EXPECT_THAT(MakeTransport({.name = "null", .world = Alone()}),
              FailsWith("made nothing"));
  EXPECT_THAT(MakeTransport({"absent"}),
              FailsWith("absent on cpu, unavailable: no card"));
  EXPECT_THAT(RegisterTransport({.name = "gloo", .make = throws}),
              FailsWith("already has"));
  EXPECT_THAT(
      RegisterTransport({.name = "other", .make = throws, .is_default = true}),
      FailsWith("default transport \"gloo\""));
  EXPECT_THAT(RegisterTransport({.name = "empty"}),
              FailsWith("needs a name, and a function"));

  ASSERT_OK(RegisterTransport(
      {.name = "null", .device_type = c10::kMTIA, .make = throws}));
  EXPECT_THAT(MakeTransport({"null"}),
              FailsWith("more than one transport \"null\""));
}

TEST(RegistryTest, ARaceOnThePlugInsMachineFailsTheProcess) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto race = [] {
    LoadPlugin(kSimLibrary).IgnoreError();
    const c10::Device device = sim::PluginMachine().device(0);
    const at::Tensor x = at::ones({1}, device);
    const c10::StreamGuard guard(
        c10::impl::VirtualGuardImpl(device.type()).getNewStream(device));
    x.neg();
    std::exit(0);
  };
  EXPECT_EXIT(race(), testing::ExitedWithCode(1),
              "race: the read by aten::neg");
}

TEST(RegistryTest, RefusesWhatIsNoPlugIn) {
  EXPECT_THAT(LoadPlugin("/no/such.so"),
              FailsWith("cannot load the plug-in \"/no/such.so\""));
  EXPECT_THAT(LoadPlugin(""), FailsWith("no path"));
  EXPECT_THAT(LoadPlugin("libm.so.6"),
              FailsWith("does not use PIPELOOM_PLUGIN"));
  setenv("PIPELOOM_PLUGINS", ":/no/such.so", /*replace=*/1);
  EXPECT_THAT(MakeTransport({"local"}),
              FailsWith("PIPELOOM_PLUGINS: cannot load"));
  unsetenv("PIPELOOM_PLUGINS");
}

TEST(RegistryTest, StagesMustShowOneDevice) {
  EXPECT_THAT(DeviceOf({Stage{}}), FailsWith("list no weights"));
  const Stage mixed = {.index = 2,
                       .parameters = {at::ones({1})},
                       .tied = {{"t", at::empty({1}, at::kMeta)}}};
  EXPECT_THAT(DeviceOf({mixed}), FailsWith("stage 2 has a weight on meta"));
}

}  // namespace
}  // namespace pipeloom::test

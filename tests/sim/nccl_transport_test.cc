// The stream transports: NCCL on the double, and c10d.

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include <chrono>
#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <vector>

#include "pipeloom/executor/transports/c10d.h"
#include "pipeloom/executor/transports/nccl.h"
#include "pipeloom/sim/machine.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"
#include "tests/torch_support/cluster.h"
#include "tests/torch_support/tensors.h"

namespace pipeloom {
namespace {

using std::chrono::milliseconds;
using test::FailsWith;
using test::Must;
using test::Near;
using test::OnThreads;

constexpr auto kSend = Transfer::Direction::kSend;
constexpr auto kRecv = Transfer::Direction::kRecv;

std::vector<Link> AllLinks(int size) {
  std::vector<Link> links;
  for (int source = 0; source < size; ++source) {
    for (int destination = 0; destination < size; ++destination) {
      if (source != destination) links.push_back({source, destination});
    }
  }
  return links;
}

// Connects, and hands each rank's number to the next.
void PassRound(Transport& transport) {
  const int size = transport.size();
  const int previous = (transport.rank() + size - 1) % size;
  ASSERT_OK(transport.Connect(AllLinks(size)));
  const c10::StreamGuard guard(*transport.stream());
  const at::Tensor out = at::full({3}, transport.rank(), transport.device());
  const at::Tensor in = at::empty_like(out);
  ASSERT_OK(transport.Post(
      {{kSend, (transport.rank() + 1) % size, out}, {kRecv, previous, in}}));
  EXPECT_TRUE(Near(in, at::full({3}, previous)));
}

absl::Status AwaitFailure(Transport& transport) {
  for (int i = 0; i < 20000 && transport.Health().ok(); ++i) {
    std::this_thread::sleep_for(milliseconds(1));
  }
  return transport.Health();
}

void ExpectClean(const sim::Machine& machine) {
  EXPECT_OK(machine.Check());
  EXPECT_EQ(machine.report().open_communicators, 0);
}

TEST(NcclTransportTest, ConnectsAndTearsDownUnderEveryTiming) {
  for (int seed = 0; seed < test::Seeds(12); ++seed) {
    SCOPED_TRACE(seed);
    sim::Machine machine(
        {.devices = 2 + seed / 6 % 3, .seed = static_cast<uint64_t>(seed)});
    auto ends = Must(seed % 4 == 3 ? machine.C10dTransports()
                                   : machine.NcclTransports());
    OnThreads(machine.size(), [&](int rank) {
      PassRound(*ends[rank]);
      PassRound(*ends[rank]);
      ends[rank].reset();
    });
    ExpectClean(machine);
  }
}

TEST(NcclTransportTest, NothingWaitsOnceConnected) {
  sim::Machine machine({.devices = 2});
  const auto ends = Must(machine.NcclTransports());
  OnThreads(2, [&](int rank) { EXPECT_OK(ends[rank]->Connect({{0, 1}})); });
  const int64_t waits = machine.report().host_waits;
  for (int rank : {0, 1}) {
    const c10::StreamGuard guard(*ends[rank]->stream());
    const at::Tensor x = at::empty({2}, machine.device(rank));
    EXPECT_OK(ends[rank]->Post({{rank == 0 ? kSend : kRecv, 1 - rank, x}}));
    EXPECT_OK(ends[rank]->AllReduce(x, {0, 1}));
  }
  EXPECT_EQ(machine.report().host_waits, waits);
}

TEST(NcclTransportTest, EveryDtypeTravelsAndSums) {
  sim::Machine machine({.devices = 3});
  const auto ends = Must(machine.NcclTransports());
  OnThreads(3, [&](int rank) {
    Transport& end = *ends[rank];
    ASSERT_OK(end.Connect(AllLinks(3)));
    const c10::StreamGuard guard(*end.stream());
    for (at::ScalarType type :
         {at::kBool, at::kByte, at::kChar, at::kShort, at::kInt, at::kLong,
          at::kUInt16, at::kUInt32, at::kUInt64, at::kHalf, at::kBFloat16,
          at::kFloat, at::kDouble, at::kComplexFloat, at::kComplexDouble,
          at::kFloat8_e4m3fn}) {
      SCOPED_TRACE(type);
      const auto values = [&](int factor) {
        return (at::arange(3) * factor).to(type);
      };
      const auto expect = [&](const at::Tensor& x, int factor) {
        EXPECT_TRUE(
            x.cpu().view(at::kByte).equal(values(factor).view(at::kByte)));
      };
      const at::Tensor x = values(rank + 1).to(end.device());
      const at::Tensor y = at::empty_like(x);
      ASSERT_OK(
          end.Post({{kSend, (rank + 1) % 3, x}, {kRecv, (rank + 2) % 3, y}}));
      expect(y, (rank + 2) % 3 + 1);
      ASSERT_OK(end.AllReduce(x, {0, 1, 2}));
      expect(x, 6);
    }
    const at::Tensor x = at::full({2}, rank + 1.0, end.device());
    ASSERT_OK(rank == 1 ? end.AllReduce(x, {1}) : end.AllReduce(x, {0, 2}));
    EXPECT_TRUE(Near(x, at::full({2}, rank == 1 ? 2.0 : 4.0)));
  });
  EXPECT_OK(machine.Check());
}

TEST(NcclTransportTest, StartsFromAStoreAndTellsPeersOfAnAbort) {
  sim::Machine machine({.devices = 4, .peers_see_abort = false});
  const auto store = c10::make_intrusive<c10d::HashStore>();
  OnThreads(4, [&](int rank) {
    const std::vector<int> ranks = {rank % 2 + 2, rank % 2};
    const auto end = Must(MakeNcclTransport(
        World{.store = store, .rank = rank, .size = 4, .local_rank = rank},
        {.ranks = ranks, .api = machine.nccl()}));
    EXPECT_EQ(end->device(), machine.device(rank));
    EXPECT_EQ(end->rank(), rank < 2 ? 1 : 0);
    EXPECT_EQ(end->world_ranks(), ranks);
    PassRound(*end);
    if (rank == 3) end->Abort(absl::InternalError("out of coffee"));
    if (rank == 1) {
      EXPECT_THAT(AwaitFailure(*end),
                  FailsWith("rank 0 failed: out of coffee"));
    }
  });
  ExpectClean(machine);
}

TEST(NcclTransportTest, EveryRankHearsWhyThereIsNoId) {
  sim::Machine machine({.devices = 2});
  machine.FailCall(0, "ncclGetUniqueId");
  const auto store = c10::make_intrusive<c10d::HashStore>();
  OnThreads(2, [&](int rank) {
    EXPECT_THAT(
        MakeNcclTransport(World{store, rank, 2, rank}, {.api = machine.nccl()}),
        FailsWith("ncclGetUniqueId failed"));
  });
}

TEST(NcclTransportTest, EveryRankHearsThatOneCouldNotBegin) {
  sim::Machine machine({.devices = 2});
  machine.FailCall(1, "ncclCommInitRank");
  const auto store = c10::make_intrusive<c10d::HashStore>();
  OnThreads(2, [&](int rank) {
    EXPECT_THAT(
        MakeNcclTransport(World{store, rank, 2, rank}, {.api = machine.nccl()}),
        FailsWith("ncclCommInitRank failed"));
  });
  ExpectClean(machine);
}

TEST(NcclTransportTest, RefusesABadStart) {
  sim::Machine machine({.devices = 2});
  const NcclOptions options = {.timeout = milliseconds(20),
                               .api = machine.nccl()};
  const NcclUniqueId id = Must(NewNcclUniqueId(options));
  EXPECT_THAT(MakeNcclTransport(id, 2, 2, options), FailsWith("no rank 2"));
  EXPECT_THAT(
      MakeNcclTransport(id, 0, 2, {.device = c10::kCPU, .api = options.api}),
      FailsWith("runs on sim, not on cpu"));
  EXPECT_THAT(
      MakeNcclTransport(id, 0, 2,
                        {.device = c10::Device("sim:99"), .api = options.api}),
      FailsWith("there is no sim:99"));
  EXPECT_THAT(MakeNcclTransport(id, 0, 2, options),
              FailsWith("has every rank started"));
  ExpectClean(machine);
}

TEST(NcclTransportTest, RefusesToBeMadeBlocking) {
  const sim::Machine machine;
  const NcclOptions options = {.api = machine.nccl()};
  const World alone = {.store = c10::make_intrusive<c10d::HashStore>()};
  const NcclUniqueId id = Must(NewNcclUniqueId(options));
  const auto refused = FailsWith("unset NCCL_COMM_BLOCKING");
  for (const char* value : {"1", "0x1"}) {
    setenv("NCCL_COMM_BLOCKING", value, /*replace=*/1);
    EXPECT_THAT(MakeNcclTransport(alone, options), refused);
    EXPECT_THAT(MakeNcclTransport(id, 0, 1, options), refused);
  }
  setenv("NCCL_COMM_BLOCKING", "0", /*replace=*/1);
  EXPECT_OK(MakeNcclTransport(id, 0, 1, options));
  unsetenv("NCCL_COMM_BLOCKING");
  ExpectClean(machine);
}

TEST(NcclTransportTest, AnEndlessTimeoutWaitsForALateRank) {
  const sim::Machine machine({.devices = 2});
  const auto store = c10::make_intrusive<c10d::HashStore>();
  OnThreads(2, [&](int rank) {
    std::this_thread::sleep_for(milliseconds(50 * rank));
    EXPECT_OK(MakeNcclTransport(World{store, rank, 2, rank},
                                {.timeout = milliseconds::max(),
                                 .close_timeout = milliseconds::max(),
                                 .api = machine.nccl()}));
  });
  ExpectClean(machine);
}

TEST(NcclTransportTest, BorrowsTheTrainersCommunicator) {
  sim::Machine machine({.devices = 2, .blocking_communicators = true});
  const std::shared_ptr<NcclApi> api = machine.nccl();
  const NcclUniqueId id = Must(api->GetUniqueId());
  NcclComm comms[2];
  OnThreads(2, [&](int rank) {
    comms[rank] =
        Must(api->CommInitRank(id, {rank, 2, machine.device(rank).index()}));
    bool aborted = true;
    PassRound(*Must(BorrowNcclTransport(comms[rank], &aborted, {.api = api})));
    EXPECT_FALSE(aborted);
  });
  EXPECT_EQ(machine.report().open_communicators, 2);
  bool aborted = false;
  Must(BorrowNcclTransport(comms[0], &aborted, {.api = api}))
      ->Abort(absl::CancelledError("enough"));
  EXPECT_TRUE(aborted);
  const c10::DeviceGuard guard(machine.device(1));
  EXPECT_OK(api->CommAbort(comms[1]));
  ExpectClean(machine);
}

TEST(NcclTransportTest, AbortWakesAFirstContact) {
  for (bool blocking : {false, true}) {
    sim::Machine machine({.devices = 2, .blocking_communicators = blocking});
    const std::shared_ptr<NcclApi> api = machine.nccl();
    const NcclUniqueId id = Must(api->GetUniqueId());
    const NcclComm absent = Must(api->CommInitRank(id, {1, 2, 1}));
    bool aborted = false;
    auto end = Must(
        blocking ? BorrowNcclTransport(Must(api->CommInitRank(id, {0, 2, 0})),
                                       &aborted, {.api = api})
                 : MakeNcclTransport(id, 0, 2, {.api = api}));
    OnThreads(2, [&](int thread) {
      if (thread == 0) {
        EXPECT_THAT(end->Connect({{0, 1}}), FailsWith("enough"));
        return;
      }
      while (machine.report().host_waits == 0) std::this_thread::yield();
      EXPECT_OK(end->Health());
      end->Abort(absl::CancelledError("enough"));
    });
    end.reset();
    const c10::DeviceGuard guard(machine.device(1));
    EXPECT_OK(api->CommAbort(absent));
    ExpectClean(machine);
  }
}

TEST(NcclTransportTest, AnErrorSticksAndEndsInAnAbort) {
  for (const char* function :
       {"ncclSend", "ncclGroupEnd", "an NCCL operation"}) {
    SCOPED_TRACE(function);
    sim::Machine machine({.devices = 2});
    auto ends = Must(machine.NcclTransports());
    OnThreads(2, [&](int rank) { EXPECT_OK(ends[rank]->Connect({{0, 1}})); });
    const at::Tensor out = at::empty({2}, machine.device(0));
    at::Tensor in = at::empty({2}, machine.device(1));
    ASSERT_OK(ends[1]->Post({{kRecv, 0, in}}));
    function[0] == 'a' ? machine.InjectAsyncError(0)
                       : machine.FailCall(0, function);
    const std::string error = std::string(function) + " failed";
    EXPECT_THAT(ends[0]->Post({{kSend, 1, out}}), FailsWith(error));
    EXPECT_THAT(ends[0]->Health(), FailsWith(error));
    EXPECT_THAT(ends[0]->AllReduce(out, {0, 1}), FailsWith(error));
    const absl::Status own = ends[0]->Health();
    ends[0]->Abort(own);
    EXPECT_EQ(ends[0]->Health(), own);
    EXPECT_EQ(ends[0]->Post({{kSend, 1, out}}).status(), own);
    ends[0].reset();
    // The double tells the peer at once, and the store says why.
    for (int i = 0; i < 2; ++i) {
      EXPECT_THAT(AwaitFailure(*ends[1]), FailsWith("rank 0 failed: " + error));
    }
    ends[1].reset();
    in.reset();
    ExpectClean(machine);
  }
}

TEST(NcclTransportTest, AFaultThatCouldNeverStrikeIsRefused) {
  EXPECT_THROW(sim::Machine().FailCall(0, "ncclSned"), c10::Error);
}

TEST(NcclTransportTest, TeardownAbortsWhatCannotBeFinalised) {
  sim::Machine machine({.devices = 1});
  const NcclOptions options = {.close_timeout = milliseconds(20),
                               .api = machine.nccl()};
  const auto make = [&] {
    return Must(
        MakeNcclTransport(Must(NewNcclUniqueId(options)), 0, 1, options));
  };
  machine.FailCall(0, "ncclCommFinalize");
  make();
  {
    const auto end = make();
    const c10::StreamGuard guard(*end->stream());
    sim::LaunchEndlessKernel(end->device());
  }
  make();
  ExpectClean(machine);
}

TEST(NcclTransportTest, OverlapNeedsAnImplicitLaunchOrder) {
  const auto check = [](bool implicit, bool allow) {
    const sim::Machine machine({.implicit_launch_order = implicit});
    const NcclOptions options = {.allow_unordered_communicators = allow,
                                 .api = machine.nccl()};
    return Must(
               MakeNcclTransport(Must(NewNcclUniqueId(options)), 0, 1, options))
        ->CheckOverlap();
  };
  EXPECT_THAT(check(false, false), FailsWith("implicit_launch_order"));
  EXPECT_OK(check(true, false));
  EXPECT_OK(check(false, true));
}

// Notes its calls, and throws at every receive.
class SendOnlyBackend : public c10d::Backend {
 public:
  using Work = c10::intrusive_ptr<c10d::Work>;

  SendOnlyBackend() : Backend(/*rank=*/0, /*size=*/2) {}

  // NOLINTNEXTLINE(readability-const-return-type): as c10d declares it.
  const std::string getBackendName() const override { return "send-only"; }
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { calls += "("; }
  Work endCoalescing() override { return Note(")"); }
  Work send(std::vector<at::Tensor>&, int, int) override { return Note("s"); }
  Work recv(std::vector<at::Tensor>&, int, int) override {
    throw std::runtime_error("no cable");
  }

  std::string calls;

 private:
  Work Note(const char* call) {
    calls += call;
    return nullptr;
  }
};

TEST(C10dStreamTest, CoalescesEvenOneTransferAndClosesAGroupThatThrows) {
  const sim::Machine machine;
  const auto backend = c10::make_intrusive<SendOnlyBackend>();
  const auto end = Must(MakeC10dTransport(backend, {machine.device(0)}));
  const at::Tensor x = at::empty({2}, machine.device(0));
  EXPECT_OK(end->Post({{kSend, 1, x}}));
  EXPECT_OK(end->Post({}));
  EXPECT_OK(end->Post({{kSend, 1, x}, {kSend, 1, x}}));
  EXPECT_THAT(end->Post({{kSend, 1, x}, {kRecv, 1, x}}), FailsWith("no cable"));
  EXPECT_THAT(end->Post({{kSend, 1, x}}), FailsWith("no cable"));
  EXPECT_EQ(backend->calls, "(s)(ss)(s)");
}

}  // namespace
}  // namespace pipeloom

// The host transports, with threads for ranks. Gloo runs over loopback.

#include <ATen/ATen.h>
#include <sched.h>

#include <array>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <future>
#include <latch>
#include <mutex>
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "executor/src/transports/abort_notices.h"
#include "pipeloom/executor/transport_registry.h"
#include "pipeloom/executor/transports/gloo.h"
#include "pipeloom/executor/transports/local.h"
#include "tests/support/status.h"
#include "tests/torch_support/cluster.h"

namespace pipeloom {
namespace {

using enum Transfer::Direction;
using End = std::shared_ptr<Transport>;
using std::chrono::milliseconds;
using test::FailsWith;
using test::Must;
using test::OnThreads;

absl::Status Await(absl::StatusOr<std::unique_ptr<Pending>> pending) {
  return pending.ok() ? (*pending)->Wait() : pending.status();
}

absl::Status Move(Transport& end, Transfer::Direction direction, int peer,
                  const at::Tensor& tensor) {
  return Await(end.Post({{direction, peer, tensor}}));
}

// The entries of a folder of /proc/self.
int Count(const std::string& folder) {
  const std::filesystem::directory_iterator entries("/proc/self/" + folder);
  return std::distance(begin(entries), end(entries));
}

void ConnectAll(Transport& end) {
  std::vector<Link> links;
  for (int source = 0; source < end.size(); ++source) {
    for (int destination = 0; destination < end.size(); ++destination)
      if (source != destination) links.push_back({source, destination});
  }
  ASSERT_OK(end.Connect(links));
}

// "local", "gloo", or "borrowed": a trainer's own backend, with a store.
// Without "_sockets" the ranks are as if on different machines.
class TransportTest : public testing::TestWithParam<std::string> {
 protected:
  std::vector<End> Make(int size) {
    if (GetParam() == "local") return MakeLocalTransports(size);
    const auto store = c10::make_intrusive<c10d::HashStore>();
    const bool borrows = GetParam().starts_with("borrowed");
    std::vector<End> ends(size);
    std::vector<std::shared_ptr<C10dTransport>> groups(size);
    OnThreads(size, [&](int rank) {
      ends[rank] = groups[rank] = Must(MakeGlooTransport({store, rank, size}));
      if (borrows) {
        ends[rank] =
            Must(MakeC10dTransport(groups[rank]->backend(), {.store = store}));
      }
      if (HasSockets()) ConnectAll(*ends[rank]);
    });
    if (borrows) lenders_ = std::move(groups);
    return ends;
  }

  static bool HasSockets() { return GetParam().ends_with("_sockets"); }

  std::vector<std::shared_ptr<C10dTransport>> lenders_;
};

INSTANTIATE_TEST_SUITE_P(, TransportTest,
                         testing::Values("local", "gloo", "borrowed",
                                         "gloo_sockets", "borrowed_sockets"),
                         [](const auto& info) { return info.param; });

TEST_P(TransportTest, CarriesEveryDtypeInOrder) {
  const std::vector<End> ends = Make(2);
  std::vector<Transfer> sends, receives;
  for (at::ScalarType type :
       {at::kBool, at::kByte, at::kShort, at::kLong, at::kHalf, at::kBFloat16,
        at::kDouble, at::kComplexFloat, at::kFloat8_e4m3fn, at::kUInt16}) {
    sends.push_back({kSend, 1, (at::rand({3, 5}) * 9).floor().to(type)});
    receives.push_back({kRecv, 0, at::empty({3, 5}, type)});
  }
  // Neither call may wait for the other end.
  const auto sent = Must(ends[0]->Post(sends));
  for (const Transfer& one : receives) ASSERT_OK(Await(ends[1]->Post({one})));
  ASSERT_OK(sent->Wait());
  for (size_t i = 0; i < sends.size(); ++i) {
    EXPECT_TRUE(receives[i].tensor.view(at::kByte).equal(
        sends[i].tensor.view(at::kByte)))
        << i;
  }
}

TEST_P(TransportTest, BuffersOnlyWhatASocketTakes) {
  const std::vector<End> ends = Make(2);
  const int64_t least = HasSockets() ? (32 << 10) + 1 : 1;
  auto sent = std::async(std::launch::async, [&] {
    return Move(*ends[0], kSend, 1, at::ones(least, at::kByte));
  });
  EXPECT_EQ(sent.wait_for(milliseconds(50)), std::future_status::timeout);
  EXPECT_OK(Move(*ends[1], kRecv, 0, at::empty(least, at::kByte)));
  EXPECT_OK(sent.get());
}

// Each sends many times what a socket holds before the other looks.
TEST_P(TransportTest, CrossedMessagesOfAllSizesKeepTheirOrder) {
  const std::vector<End> ends = Make(2);
  at::manual_seed(0);
  const at::Tensor lengths = at::randint(1, 10000, {2, 200});
  std::array<std::vector<Transfer>, 2> sends, receives;
  std::vector<std::unique_ptr<Pending>> pending;
  for (const int rank : {0, 1}) {
    for (const at::Tensor& length : lengths[rank].unbind()) {
      const at::Tensor sent = at::rand(length.item<int64_t>());
      sends[rank].push_back({kSend, 1 - rank, sent});
      receives[rank].push_back({kRecv, rank, at::empty_like(sent)});
    }
    pending.push_back(Must(ends[rank]->Post(sends[rank])));
  }
  for (const int rank : {0, 1}) {
    for (const Transfer& receive : receives[rank])
      pending.push_back(Must(ends[1 - rank]->Post({receive})));
  }
  for (; !pending.empty(); pending.pop_back())
    ASSERT_OK(pending.back()->Wait());
  for (const int rank : {0, 1}) {
    for (size_t i = 0; i < sends[rank].size(); ++i)
      EXPECT_TRUE(receives[rank][i].tensor.equal(sends[rank][i].tensor)) << i;
  }
}

TEST_P(TransportTest, SumsInRankOrder) {
  const std::vector<End> ends = Make(4);
  for (const std::vector<int>& ranks :
       {std::vector{0, 1, 2, 3}, {0, 2, 3}, {1, 3}, {2}}) {
    for (int length : {0, 1, 7, 100003}) {
      const at::Tensor values = at::randn({4, length});
      at::Tensor expected = at::zeros(length);
      for (int rank : ranks) expected += values[rank];
      OnThreads(ranks.size(), [&](int i) {
        const at::Tensor sum = values[ranks[i]].clone();
        EXPECT_OK(Await(ends[ranks[i]]->AllReduce(sum, ranks)));
        EXPECT_TRUE(sum.equal(expected)) << ranks[i] << " " << length;
      });
    }
  }
}

TEST_P(TransportTest, SumsMayBeAwaitedInAnyOrder) {
  const std::vector<End> ends = Make(3);
  std::vector<at::Tensor> sums;
  std::vector<std::unique_ptr<Pending>> pending;
  for (const End& end : ends) {
    for (int length : {50000, 3, 60000}) {
      sums.push_back(at::ones(length, at::kShort));
      pending.push_back(Must(end->AllReduce(sums.back(), {0, 1, 2})));
    }
  }
  for (int i = 8; i >= 0; --i) {
    ASSERT_OK(pending[i]->Wait());
    EXPECT_TRUE(sums[i].eq(3).all().item<bool>());
  }
}

TEST_P(TransportTest, RefusesBadArgumentsAndStaysUsable) {
  const std::vector<End> ends = Make(2);
  Transport& end = *ends[0];
  EXPECT_THAT(Move(end, kSend, 2, at::ones(1)), FailsWith("has no peer 2"));
  EXPECT_THAT(Move(end, kRecv, 0, at::ones(1)), FailsWith("has no peer 0"));
  EXPECT_THAT(Move(end, kSend, 1, at::ones({2, 2}).t()),
              FailsWith("contiguous"));
  EXPECT_THAT(Move(end, kSend, 1, at::empty(1, at::kMeta)),
              FailsWith("a tensor on meta"));
  for (const std::vector<int>& ranks : {std::vector{1}, {1, 0}, {0, 2}, {}}) {
    EXPECT_THAT(end.AllReduce(at::ones(1), ranks), FailsWith("cannot all-red"));
  }
  EXPECT_OK(end.Health());
}

TEST_P(TransportTest, AbortWakesEveryoneWithItsReasonAndLeaksNothing) {
  Make(1);  // libtorch sets some things up once.
  lenders_.clear();
  const int files = Count("fd");
  const int threads = Count("task");
  for (int length : {1, 100000}) {
    const std::vector<End> ends = Make(4);
    // Rank 3 waits for something else, so nothing here can finish.
    std::latch posted(4);
    OnThreads(5, [&](int rank) {
      if (rank == 4) {
        posted.wait();
        return ends[1]->Abort(absl::InternalError("boom"));
      }
      auto pending =
          rank == 3 ? ends[3]->Post({{kRecv, 1, at::ones(length)},
                                     {kRecv, 1, at::ones(length)}})
                    : ends[rank]->AllReduce(at::ones(length), {0, 1, 2, 3});
      posted.count_down();
      const absl::Status status = Await(std::move(pending));
      EXPECT_EQ(status.message(), rank == 1 ? "boom" : "rank 1 failed: boom");
      ends[rank]->Abort(status);
      EXPECT_EQ(ends[rank]->Health(), status);
      EXPECT_EQ(Move(*ends[rank], kSend, rank ^ 1, at::ones(1)), status);
    });
  }
  lenders_.clear();
  EXPECT_EQ(Count("fd"), files);
  // A joined thread lingers in /proc for a moment.
  for (int i = 0; i < 500 && Count("task") > threads; ++i) {
    std::this_thread::sleep_for(milliseconds(10));
  }
  EXPECT_LE(Count("task"), threads);
}

TEST_P(TransportTest, WaitingForADestroyedEndFails) {
  std::vector<End> ends = Make(2);
  const auto pending = Must(ends[0]->Post({{kRecv, 1, at::empty(1)}}));
  ends[1] = nullptr;
  if (!lenders_.empty()) lenders_[1] = nullptr;
  const absl::Status status = pending->Wait();
  EXPECT_TRUE(absl::IsUnavailable(status)) << status;
  EXPECT_THAT(status, FailsWith("rank 1"));
}

TEST_P(TransportTest, ASenderMayLeaveAtOnce) {
  std::vector<End> ends = Make(2);
  const at::Tensor sent = at::rand(4 << 20);
  const at::Tensor received = at::empty_like(sent);
  const auto pending = Must(ends[1]->Post({{kRecv, 0, received}}));
  ASSERT_OK(Move(*ends[0], kSend, 1, sent));
  ends[0] = nullptr;
  if (!lenders_.empty()) lenders_[0] = nullptr;
  ASSERT_OK(pending->Wait());
  EXPECT_TRUE(received.equal(sent));
}

TEST(LocalTest, SizeMismatchFailsBothEnds) {
  const std::vector<End> ends = MakeLocalTransports(2);
  const auto sent = Must(ends[0]->Post({{kSend, 1, at::ones(2)}}));
  const auto mismatch =
      FailsWith("rank 0 sends 8 bytes, but rank 1 receives 4");
  EXPECT_THAT(Move(*ends[1], kRecv, 0, at::empty(1)), mismatch);
  EXPECT_THAT(sent->Wait(), mismatch);
}

TEST(LocalTest, RunReturnsTheFirstError) {
  const absl::Status status = RunLocalRanks(3, [](const End& end) {
    if (end->rank() == 2) throw std::runtime_error("boom");
    return Move(*end, kRecv, 2, at::empty(1));
  });
  EXPECT_EQ(status.message(), "boom");
  EXPECT_OK(RunLocalRanks(2, [](const End&) { return absl::OkStatus(); }));
  EXPECT_THAT(RunLocalRanks(0, nullptr), FailsWith("at least 1 rank"));
}

TEST(GlooTest, PipelinesAndTheTrainersOwnCallsCoexist) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  OnThreads(4, [&](int rank) {
    const auto join = [&](int first, int stride) {
      return Must(MakeGlooTransport({store, rank, 4},
                                    {.ranks = {first, first + stride}}));
    };
    const auto pipeline = join(rank / 2 * 2, 1);
    const auto data_parallel = join(rank % 2, 2);
    EXPECT_THAT(pipeline->world_ranks(),
                testing::ElementsAre(rank / 2 * 2, rank / 2 * 2 + 1));
    EXPECT_EQ(data_parallel->rank(), rank / 2);
    std::vector<at::Tensor> sum = {at::full({1}, rank)};
    EXPECT_OK(Await(data_parallel->AllReduce(sum[0], {0, 1})));
    EXPECT_EQ(sum[0].item<int>(), 2 + rank % 2 * 2);
    // A borrowed backend outlives its transport unharmed.
    EXPECT_EQ(Must(MakeC10dTransport(pipeline->backend()))->world_ranks(),
              pipeline->world_ranks());
    pipeline->backend()->allreduce(sum)->wait();
    EXPECT_EQ(sum[0].item<int>(), 6);
  });
}

TEST(GlooTest, ChangesTheThreadsPolicyOnlyOnRequest) {
  if (sched_getscheduler(0) != SCHED_OTHER)
    GTEST_SKIP() << "threads inherit another policy than the default here";
  const auto store = c10::make_intrusive<c10d::HashStore>();
  std::vector<End> ends(2);
  OnThreads(2, [&](int rank) {
    ends[rank] = Must(MakeGlooTransport({store, rank, 2}));
  });
  EXPECT_EQ(StopGlooPreempting(), 2);
  EXPECT_EQ(StopGlooPreempting(), 0);
}

TEST(GlooTest, StopsWaitingForPeersWhenItIsCancelled) {
  for (const int rank : {0, 1}) {
    MeetingScope meeting;
    const std::jthread other([&] { meeting.Cancel(); });
    EXPECT_THAT(
        MakeGlooTransport({c10::make_intrusive<c10d::HashStore>(), rank, 2}),
        FailsWith("was cancelled"));
  }
}

TEST(GlooTest, NamesWhoIsMissingAndMeetsAfreshAfterwards) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  const GlooOptions brief = {.timeout = milliseconds(50)};
  EXPECT_THAT(MakeGlooTransport({store, 1, 3}, brief),
              FailsWith("rank 0 did not join the group [0,1,2]"));
  EXPECT_THAT(MakeGlooTransport({store, 0, 3}, brief),
              FailsWith("ranks 1, 2 did not join"));
  OnThreads(3,
            [&](int rank) { EXPECT_OK(MakeGlooTransport({store, rank, 3})); });
  EXPECT_THAT(MakeGlooTransport({store, 0, 3}, {.ranks = {1, 2}}),
              FailsWith("include this one"));
}

TEST(MeetingTest, AnEndlessTimeoutWaitsForALateRank) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  const milliseconds never = milliseconds::max();
  OnThreads(2, [&](int rank) {
    const World world = {store, rank, 2};
    std::this_thread::sleep_for(milliseconds(50 * rank));
    EXPECT_OK(MakeGlooTransport(world, {.timeout = never}));
    EXPECT_OK(
        MakeTransport({.name = "local", .world = world, .timeout = never}));
  });
}

// Its check() holds its caller until the gate opens.
class GatedStore : public c10d::HashStore {
 public:
  bool check(const std::vector<std::string>& keys) override {
    std::call_once(first_, [&] { entered.count_down(); });
    gate.wait();
    return HashStore::check(keys);
  }

  std::latch entered{1};
  std::latch gate{1};

 private:
  std::once_flag first_;
};

TEST(StoreNoticesTest, AFetchKeepsTheNoticeThatASlowStoreHasYetToTake) {
  const auto store = c10::make_intrusive<GatedStore>();
  const auto notices = internal::MakeStoreNotices(*store, 0);
  store->entered.wait();
  notices->Publish("boom");
  EXPECT_EQ(notices->Fetch(1), std::nullopt);
  store->gate.count_down();
  for (int i = 0; i < 100 && !notices->Peek(); ++i) notices->Fetch(1);
  EXPECT_EQ(notices->Peek(), "boom");
}

// Otherwise its peer would see it close, and publish that as the cause.
TEST(StoreNoticesTest, ALinkStaysOpenUntilItsPipelineHasPublished) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  const std::shared_ptr pipeline = internal::MakeStoreNotices(*store, 0);
  const auto link = internal::Overhear(pipeline);
  const std::jthread aborter([&] {
    std::this_thread::sleep_for(milliseconds(20));
    pipeline->Publish("boom");
  });
  link->Publish("the link's own words");
  EXPECT_EQ(link->Peek(), "boom");
}

TEST(GlooTest, NamesABadVariable) {
  setenv("WORLD_SIZE", "2", 1);
  unsetenv("RANK");
  EXPECT_THAT(WorldFromEnvironment(), FailsWith("RANK is not set"));
  setenv("RANK", "2", 1);
  EXPECT_THAT(WorldFromEnvironment(),
              FailsWith("RANK is \"2\", but must be a number from 0 to 1"));
}

}  // namespace
}  // namespace pipeloom

// The double itself: each rule of NCCL that it enforces, broken once.

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/sim/machine.h"
#include "tests/support/status.h"
#include "tests/torch_support/cluster.h"
#include "tests/torch_support/tensors.h"

namespace pipeloom::test {
namespace {

using Progress = NcclApi::Progress;
using Calls = std::function<absl::Status()>;

// One rank of a communicator, with nothing between the test and NCCL's calls.
struct End {
  at::Tensor Full(double value, int64_t count = 4) const {
    const c10::StreamGuard guard(stream);
    return kept->emplace_back(at::full({count}, value, stream.device()));
  }
  absl::Status Send(const at::Tensor& x) const {
    return api->Send(x.data_ptr(), x.numel(), x.scalar_type(), 1 - rank, comm,
                     stream);
  }
  absl::Status Recv(const at::Tensor& x) const {
    return api->Recv(x.data_ptr(), x.numel(), x.scalar_type(), 1 - rank, comm,
                     stream);
  }
  absl::Status Settle() const {
    for (;; std::this_thread::sleep_for(std::chrono::microseconds(20))) {
      PIPELOOM_ASSIGN_OR_RETURN(const Progress progress,
                                api->CommGetAsyncError(comm));
      if (progress == Progress::kDone) return absl::OkStatus();
    }
  }
  absl::Status Group(const Calls& calls, bool settle = true) const {
    absl::Status status = api->GroupStart();
    status.Update(calls());
    status.Update(api->GroupEnd().status());
    return status.ok() && settle ? Settle() : status;
  }
  absl::Status PostSend(const at::Tensor& x) const {
    return Group([&] { return Send(x); });
  }
  absl::Status PostRecv(const at::Tensor& x) const {
    return Group([&] { return Recv(x); });
  }
  absl::Status Exchange(const at::Tensor& out, const at::Tensor& in) const {
    return Group(
        [&] { return Send(out).ok() ? Recv(in) : absl::UnknownError(""); });
  }
  absl::Status Close() const {
    PIPELOOM_RETURN_IF_ERROR(api->CommFinalize(comm));
    PIPELOOM_RETURN_IF_ERROR(Settle());
    return api->CommDestroy(comm);
  }

  std::shared_ptr<NcclApi> api;
  int rank;
  NcclComm comm;
  c10::Stream stream;
  // One thread plays both ranks, so it cannot wait to reuse a message's memory.
  std::shared_ptr<std::vector<at::Tensor>> kept =
      std::make_shared<std::vector<at::Tensor>>();
};

class NcclDoubleTest : public testing::Test {
 protected:
  void Start(sim::MachineOptions options = {}, bool connect = true) {
    ends_.clear();
    options.devices = 2;
    machine_.emplace(options);
    ends_ = NewCommunicator(connect);
  }

  std::vector<End> NewCommunicator(bool connect = true) {
    const std::shared_ptr<NcclApi> api = machine_->nccl();
    const NcclUniqueId id = Must(api->GetUniqueId());
    std::vector<End> ends;
    for (int rank : {0, 1}) {
      const c10::Device device = machine_->device(rank);
      ends.push_back({api, rank,
                      Must(api->CommInitRank(id, {rank, 2, device.index()})),
                      Must(api->AcquireStream(device))});
    }
    OnThreads(2, [&](int rank) {
      const End& end = ends[rank];
      ASSERT_OK(end.Settle());
      if (!connect) return;
      EXPECT_OK(end.Exchange(end.Full(0), end.Full(0)));
    });
    machine_->Settle();
    return ends;
  }

  // What the machine has found once all that can run has.
  absl::Status Verdict() {
    machine_->Settle();
    return machine_->Check();
  }

  const End& a() const { return ends_[0]; }
  const End& b() const { return ends_[1]; }

  std::optional<sim::Machine> machine_;
  std::vector<End> ends_;
};

TEST_F(NcclDoubleTest, MatchesByPositionSoSwappedMessagesPassSilently) {
  Start();
  const at::Tensor first = b().Full(0);
  const at::Tensor second = b().Full(0);
  ASSERT_OK(a().PostSend(a().Full(1)));
  ASSERT_OK(a().PostSend(a().Full(2)));
  ASSERT_OK(b().PostRecv(second));
  ASSERT_OK(b().PostRecv(first));
  EXPECT_OK(Verdict());
  EXPECT_TRUE(Near(first, at::full({4}, 2.0)));
  EXPECT_TRUE(Near(second, at::full({4}, 1.0)));
}

TEST_F(NcclDoubleTest, CrossedSendsDeadlockUnlessBufferedOrGrouped) {
  for (bool buffered : {true, false}) {
    Start({.buffered_sends = buffered});
    for (const End& end : ends_)
      ASSERT_OK(end.Exchange(end.Full(1), end.Full(0)));
    EXPECT_OK(Verdict());
    for (const End& end : ends_) ASSERT_OK(end.PostSend(end.Full(1)));
    for (const End& end : ends_) ASSERT_OK(end.PostRecv(end.Full(0)));
    EXPECT_EQ(Verdict().ok(), buffered);
  }
  EXPECT_THAT(Verdict(),
              FailsWith("sim:0 stream 1 is at ncclSend(4 x Float to 1)"));
  EXPECT_THAT(a().Settle(),
              FailsWith("sim:1 stream 1 is at ncclSend(4 x Float to 0)"));
}

TEST_F(NcclDoubleTest, FindsADeadlockThroughTheHosts) {
  Start();
  OnThreads(2, [&](int rank) {
    const End& end = ends_[rank];
    ASSERT_OK(end.PostRecv(end.Full(0)));
    if (rank == 0) return end.stream.synchronize();
    while (!end.stream.query())
      std::this_thread::sleep_for(std::chrono::microseconds(20));
  });
  EXPECT_THAT(Verdict(), FailsWith("the host of sim:1 waits for ncclRecv"));
}

TEST_F(NcclDoubleTest, OneCommunicatorIsSerialAcrossStreams) {
  Start();
  for (End end : ends_) {
    ASSERT_OK(end.PostSend(end.Full(1)));
    end.stream = Must(end.api->AcquireStream(end.stream.device()));
    ASSERT_OK(end.PostRecv(end.Full(0)));
  }
  EXPECT_THAT(Verdict(), FailsWith("deadlock"));
}

TEST_F(NcclDoubleTest, AGroupJoinsItsStreams) {
  Start();
  End other = b();
  other.stream = Must(other.api->AcquireStream(other.stream.device()));
  const at::Tensor in = b().Full(0);
  const at::Tensor out = other.Full(5);
  const at::Tensor back = a().Full(0);
  ASSERT_OK(b().Group([&] {
    return b().Recv(in).ok() ? other.Send(out) : absl::UnknownError("");
  }));
  ASSERT_OK(a().Exchange(a().Full(1), back));
  const c10::StreamGuard guard(other.stream);
  EXPECT_TRUE(Near(in, at::full({4}, 1.0)));
  EXPECT_OK(Verdict());
  EXPECT_TRUE(Near(back, at::full({4}, 5.0)));
}

TEST_F(NcclDoubleTest, AMissingWaitReadsPoison) {
  Start();
  const at::Tensor in = b().Full(0);
  ASSERT_OK(a().PostSend(a().Full(1)));
  ASSERT_OK(b().PostRecv(in));
  EXPECT_TRUE(in.isnan().all().item<bool>());
  EXPECT_THAT(Verdict(), FailsWith("does not wait for the write by ncclRecv"));
}

TEST_F(NcclDoubleTest, AnEarlyFreeSendsTheNextOwnersData) {
  Start();
  at::Tensor out = at::ones({4}, machine_->device(0));
  machine_->Settle();
  ASSERT_OK(a().PostSend(out));
  out.reset();
  EXPECT_THAT(machine_->Check(),
              FailsWith("has not waited for the read by ncclSend"));
  out = at::full({4}, 7.0, machine_->device(0));
  const at::Tensor in = b().Full(0);
  ASSERT_OK(b().PostRecv(in));
  machine_->Settle();
  EXPECT_TRUE(Near(in, at::full({4}, 7.0)));
}

TEST_F(NcclDoubleTest, SizesAndTypesMustAgreeEvenAtZero) {
  for (int64_t count : {0, 3, 4}) {
    Start();
    ASSERT_OK(a().PostSend(a().Full(1, count)));
    const at::Tensor in = b().Full(0);
    b().PostRecv(count == 4 ? in.view(at::kInt) : in).IgnoreError();
    EXPECT_THAT(Verdict(),
                FailsWith(absl::StrCat("meets ncclSend(", count, " x Float")));
  }
}

TEST_F(NcclDoubleTest, RefusesBadArguments) {
  const auto refuses = [&](const char* error,
                           const std::function<absl::Status(void*)>& call) {
    Start();
    const at::Tensor x = a().Full(1);
    EXPECT_THAT(a().Group([&] { return call(x.data_ptr()); }),
                FailsWith(error));
    EXPECT_THAT(Verdict(), FailsWith(error));
  };
  const auto send = [&](void* data, size_t count, at::ScalarType type,
                        int peer) {
    return a().api->Send(data, count, type, peer, a().comm, a().stream);
  };
  refuses("names no rank", [&](void* x) { return send(x, 4, at::kFloat, 2); });
  refuses("to itself", [&](void* x) { return send(x, 4, at::kFloat, 0); });
  refuses("NCCL lacks", [&](void* x) { return send(x, 4, at::kBool, 1); });
  refuses("not within", [&](void* x) { return send(x, 4096, at::kFloat, 1); });
  refuses("not within", [&](void*) { return send(nullptr, 4, at::kFloat, 1); });
  refuses("not within", [&](void*) { return a().Send(at::ones({4})); });
  refuses("not within", [&](void*) { return a().Send(b().Full(1)); });
  refuses("another device's stream", [&](void* x) {
    return a().api->Send(x, 4, at::kFloat, 1, a().comm, b().stream);
  });
}

TEST_F(NcclDoubleTest, RefusesTwoRanksOnOneDevice) {
  Start();
  const NcclUniqueId id = Must(a().api->GetUniqueId());
  ASSERT_OK(a().api->CommInitRank(id, {0, 2, 0}));
  EXPECT_THAT(a().api->CommInitRank(id, {1, 2, 0}), FailsWith("both on sim:0"));
}

TEST_F(NcclDoubleTest, RefusesCallsAtTheWrongTime) {
  const auto finds = [&](const char* error, const Calls& calls) {
    Start();
    calls().IgnoreError();
    EXPECT_THAT(Verdict(), FailsWith(error));
  };
  const auto launch = [&] {
    return a().Group([&] { return a().Send(a().Full(1)); }, false);
  };
  finds("without ncclGroupStart", [&] { return a().api->GroupEnd().status(); });
  finds("inside an open NCCL group", [&] {
    return a().Group([&] {
      return a().Send(a().Full(1)).ok() ? a().Send(a().Full(2))
                                        : absl::OkStatus();
    });
  });
  finds("before polling saw its NCCL group launched", [&] {
    absl::Status status = launch();
    a().Full(1);
    return status;
  });
  finds("before polling saw the previous call", [&] {
    return launch().ok() ? a().api->CommFinalize(a().comm) : absl::OkStatus();
  });
  finds("while another thread is using it", [&] {
    return a().Group([&] {
      absl::Status status = a().Send(a().Full(1));
      std::thread([&] { a().Settle().IgnoreError(); }).join();
      return status;
    });
  });
  finds("before ncclCommFinalize had ended", [&] {
    return a().api->CommFinalize(a().comm).ok() ? a().api->CommDestroy(a().comm)
                                                : absl::OkStatus();
  });
  finds("after it was destroyed",
        [&] { return a().Close().ok() ? a().Settle() : absl::OkStatus(); });
  finds("or aborted", [&] {
    return a().api->CommAbort(a().comm).ok() ? launch() : absl::OkStatus();
  });
  finds("while another device is current",
        [&] { return b().api->CommAbort(b().comm); });
  finds("is left over", [&] {
    return a().PostSend(a().Full(1)).ok() ? b().Close() : absl::OkStatus();
  });
}

TEST_F(NcclDoubleTest, AFirstContactHoldsTheHostUntilThePeerComes) {
  Start({}, /*connect=*/false);
  ASSERT_OK(a().Group([&] { return a().Send(a().Full(1)); }, /*settle=*/false));
  for (int i = 0; i < 50; ++i) {
    ASSERT_EQ(Must(a().api->CommGetAsyncError(a().comm)),
              Progress::kInProgress);
  }
  EXPECT_OK(b().PostRecv(b().Full(0)));
  EXPECT_OK(a().Settle());
  EXPECT_EQ(machine_->report().host_waits, 2);
  EXPECT_OK(Verdict());
}

TEST_F(NcclDoubleTest, FirstContactsMustBeInOneOrderAndGroupedAlike) {
  for (bool blocking : {false, true}) {
    Start({.buffered_sends = true, .blocking_communicators = blocking},
          /*connect=*/false);
    OnThreads(2, [&](int rank) {
      EXPECT_THAT(ends_[rank].PostSend(ends_[rank].Full(1)),
                  FailsWith("waits for a first contact"));
    });
  }
  Start({}, /*connect=*/false);
  ASSERT_OK(a().Group([&] { return a().Send(a().Full(1)); }, /*settle=*/false));
  EXPECT_THAT(b().Exchange(b().Full(1), b().Full(0)),
              FailsWith("group their first contact differently"));
}

TEST_F(NcclDoubleTest, TwoCommunicatorsNeedOneOrder) {
  const auto run = [&](bool implicit, bool same_order) {
    Start({.implicit_launch_order = implicit});
    const std::vector<End> others = NewCommunicator();
    for (const End* end : {&a(), &others[0]})
      end->PostSend(end->Full(1)).IgnoreError();
    for (const End* end :
         {same_order ? &b() : &others[1], same_order ? &others[1] : &b()}) {
      end->PostRecv(end->Full(0)).IgnoreError();
    }
    return Verdict();
  };
  EXPECT_OK(run(true, true));
  EXPECT_THAT(run(true, false), FailsWith("deadlock"));
  EXPECT_THAT(run(false, true), FailsWith("unordered operations"));
}

TEST_F(NcclDoubleTest, ADeadPeerIsSilentAndOnlyAnAbortEndsTheWait) {
  Start({.peers_see_abort = false});
  machine_->CutOff(1);
  ASSERT_OK(a().PostRecv(a().Full(0)));
  ASSERT_OK(b().PostSend(b().Full(1)));
  EXPECT_OK(Verdict());
  EXPECT_OK(a().Settle());
  for (int i = 0; i < 20; ++i) ASSERT_FALSE(a().stream.query());
  ASSERT_OK(a().api->CommAbort(a().comm));
  EXPECT_TRUE(a().stream.query());
  EXPECT_OK(b().Settle());
  EXPECT_EQ(machine_->report().open_communicators, 1);
}

}  // namespace
}  // namespace pipeloom::test

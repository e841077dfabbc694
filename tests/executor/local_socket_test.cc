// The sockets between ranks of one machine, beside Gloo.

#include "executor/src/transports/local_socket.h"

#include <ATen/ATen.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <memory>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "pipeloom/executor/transports/gloo.h"
#include "tests/support/status.h"
#include "tests/torch_support/cluster.h"

namespace pipeloom::internal {
namespace {

using enum Transfer::Direction;
using test::FailsWith;
using test::Must;
using test::OnThreads;
using Ends = std::array<std::shared_ptr<C10dTransport>, 2>;

std::array<std::shared_ptr<LocalSocket>, 2> SocketPair() {
  LocalListener listener;
  auto guest = ConnectLocally(listener.invitation());
  return {Must(listener.Accept()), guest};
}

Ends GlooPair() {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  Ends ends;
  OnThreads(2, [&](int rank) {
    ends[rank] = Must(MakeGlooTransport({store, rank, 2}));
  });
  return ends;
}

Ends ConnectedOn(const Ends& groups) {
  Ends ends;
  OnThreads(2, [&](int rank) {
    ends[rank] = Must(MakeC10dTransport(groups[rank]->backend()));
    EXPECT_OK(ends[rank]->Connect({{0, 1}}));
  });
  return ends;
}

// Passes a message, and returns whether it took a socket.
bool TakesSocket(Transport& first, Transport& second) {
  const at::Tensor received = at::zeros(1);
  const auto receive = Must(second.Post({{kRecv, 0, received}}));
  EXPECT_FALSE(receive->HasEnded());
  EXPECT_OK(Must(first.Post({{kSend, 1, at::ones(1)}}))->Wait());
  const bool ended = receive->HasEnded();
  EXPECT_OK(receive->Wait());
  EXPECT_EQ(received.item<float>(), 1);
  return ended;
}

TEST(LocalSocketTest, WhatWasSentOutlivesItsSender) {
  auto [sender, receiver] = SocketPair();
  const at::Tensor sent = at::rand({300, 4000});
  for (const at::Tensor& row : sent.unbind()) ASSERT_OK(sender->Send(row));
  // Closing with a message unread resets the connection.
  ASSERT_OK(receiver->Send(sent[0]));
  sender = nullptr;
  const at::Tensor received = at::empty_like(sent);
  for (const at::Tensor& row : received.unbind())
    ASSERT_OK(receiver->Await(receiver->Expect(row)));
  EXPECT_TRUE(received.equal(sent));
  EXPECT_THAT(receiver->Await(receiver->Expect(at::empty(1))),
              FailsWith("has closed"));
  EXPECT_THAT(receiver->Send(sent[0]), FailsWith("cannot write"));
}

TEST(LocalSocketTest, AnotherSizeIsAnErrorAndWritesNothing) {
  for (const int length : {1, 3}) {
    const auto [sender, receiver] = SocketPair();
    ASSERT_OK(sender->Send(at::ones(length)));
    const at::Tensor buffer = at::zeros(2);
    EXPECT_THAT(receiver->Await(receiver->Expect(buffer)),
                FailsWith("bytes where 8 were expected"));
    EXPECT_EQ(buffer.sum().item<float>(), 0);
  }
}

TEST(LocalSocketTest, OnlyTheInvitedAreAccepted) {
  LocalListener listener;
  Invitation guessed = listener.invitation();
  ++guessed.secret;
  const auto stranger = ConnectLocally(guessed);
  const auto guest = ConnectLocally(listener.invitation());
  const auto host = Must(listener.Accept());
  EXPECT_THAT(stranger->Await(stranger->Expect(at::empty(1))),
              FailsWith("has closed"));
  ASSERT_OK(guest->Send(at::ones(1)));
  EXPECT_OK(host->Await(host->Expect(at::empty(1))));
}

TEST(LocalSocketTest, AListenerThatIsNotHereGivesNoSocket) {
  const Invitation gone = LocalListener().invitation();
  EXPECT_EQ(ConnectLocally(gone), nullptr);
}

TEST(LocalSocketTest, AForkedChildShutsNothing) {
  const auto [sender, receiver] = SocketPair();
  const pid_t child = fork();
  if (child == 0) {
    sender->Shut();
    _exit(0);
  }
  ASSERT_EQ(waitpid(child, nullptr, 0), child);
  ASSERT_OK(sender->Send(at::ones(1)));
  EXPECT_OK(receiver->Await(receiver->Expect(at::empty(1))));
}

TEST(LocalSocketTest, TransportsOfOneGroupHearEachOther) {
  const Ends groups = GlooPair();
  const Ends first = ConnectedOn(groups);
  const Ends second = ConnectedOn(groups);
  EXPECT_TRUE(TakesSocket(*first[0], *second[1]));
  EXPECT_TRUE(TakesSocket(*second[0], *first[1]));
}

TEST(LocalSocketTest, ASocketThatOneRankHasDroppedIsReplaced) {
  for (const int rank : {0, 1}) {
    const Ends groups = GlooPair();
    Ends first = ConnectedOn(groups);
    first[rank] = nullptr;
    const Ends second = ConnectedOn(groups);
    EXPECT_TRUE(TakesSocket(*second[0], *second[1]));
  }
}

TEST(LocalSocketTest, AnAbortEndsTheWaitsOfTheWholeGroup) {
  const Ends groups = GlooPair();
  const Ends ends = ConnectedOn(groups);
  const auto receive = Must(ends[1]->Post({{kRecv, 0, at::empty(1)}}));
  groups[0]->Abort(absl::InternalError("it has no socket of its own"));
  ASSERT_TRUE(receive->HasEnded());
  EXPECT_THAT(receive->Wait(), FailsWith("lost the gloo connection to rank 0"));
}

TEST(LocalSocketTest, AVariableKeepsMessagesOnGloo) {
  const Ends groups = GlooPair();
  setenv("PIPELOOM_LOCAL_SOCKETS", "0", 1);
  const Ends ends = ConnectedOn(groups);
  unsetenv("PIPELOOM_LOCAL_SOCKETS");
  EXPECT_FALSE(TakesSocket(*ends[0], *ends[1]));
}

}  // namespace
}  // namespace pipeloom::internal

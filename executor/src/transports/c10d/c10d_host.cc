// The c10d transport on the CPU.

#include "executor/src/transports/c10d/c10d_host.h"

#include <ATen/ATen.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <future>
#include <map>
#include <string>
#include <thread>
#include <utility>

#include "executor/src/transports/c10d/neighbours.h"
#include "executor/src/transports/peers.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/executor/transports/exchange.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// Overrides Gloo's own timeout, which would close the group behind our back.
constexpr std::chrono::hours kForever(24 * 365 * 10);
// Up to this many bytes sent, a sum takes one exchange instead of two rounds.
constexpr size_t kExchangeBytes = 64 << 10;

struct Started {
  c10::intrusive_ptr<c10d::Work> work;
  int peer = 0;
  // In place of `work`, a receive from a socket.
  std::shared_ptr<LocalSocket> socket;
  int64_t message = 0;
};
using Works = c10::SmallVector<Started, 2>;

class HostTransport : public C10dBase,
                      public std::enable_shared_from_this<HostTransport> {
 public:
  using C10dBase::C10dBase;

  ~HostTransport() override {
    if (!reducer_.joinable()) return;
    std::unique_lock lock(mutex_);
    closing_ = true;
    const bool busy = !sums_.empty();
    lock.unlock();
    if (busy) Abort(absl::CancelledError("destroyed during an all-reduce"));
    wake_reducer_.notify_one();
    reducer_.join();
  }

  c10::Device device() const override { return c10::kCPU; }

  // In ascending order of peers, so no ranks wait for each other in a circle.
  absl::Status Connect(absl::Span<const Link> links) override {
    if (!gloo_) return absl::OkStatus();
    const auto move = [&](const Transfer& transfer) -> absl::Status {
      PIPELOOM_RETURN_IF_ERROR(CheckTransfers(*this, {transfer}));
      return RunRound({transfer}, kGreetingTag);
    };
    for (const int peer : PeersOf(rank(), links)) {
      if (SocketTo(peer) != nullptr) continue;
      PIPELOOM_ASSIGN_OR_RETURN(
          std::shared_ptr<LocalSocket> socket,
          Catching([&] { return GreetNeighbour(*this, peer, move); }));
      const std::lock_guard lock(mutex_);
      PIPELOOM_RETURN_IF_ERROR(Error());
      if (socket != nullptr) sockets_[peer] = std::move(socket);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Pending>> Post(
      absl::Span<const Transfer> group) override {
    PIPELOOM_RETURN_IF_ERROR(CheckTransfers(*this, group));
    auto pending = std::make_unique<PendingWorks>(shared_from_this());
    PIPELOOM_RETURN_IF_ERROR(Start(group, kMessageTag, pending->works));
    return pending;
  }

  absl::StatusOr<std::unique_ptr<Pending>> AllReduce(
      const at::Tensor& tensor, absl::Span<const int> ranks) override {
    PIPELOOM_RETURN_IF_ERROR(Error());
    PIPELOOM_RETURN_IF_ERROR(CheckAllReduce(*this, tensor, ranks));
    if (std::ssize(ranks) < size() || size() <= 2 ||
        tensor.nbytes() * (size() - 1) <= kExchangeBytes ||
        tensor.numel() < size() || (!gloo_ && !IsNativelySummed(tensor))) {
      return AllReduceByExchange(*this, tensor, ranks);
    }
    return Catching([&]() -> absl::StatusOr<std::unique_ptr<Pending>> {
      if (gloo_) return QueueSum(tensor);
      std::vector<at::Tensor> list = {tensor};
      auto pending = std::make_unique<PendingWorks>(shared_from_this());
      pending->works.push_back({backend()->allreduce(list), -1});
      return pending;
    });
  }

 private:
  struct PendingWorks : Pending {
    explicit PendingWorks(std::shared_ptr<HostTransport> transport)
        : transport(std::move(transport)) {}
    ~PendingWorks() override { transport->Adopt(works); }
    absl::Status Wait() override { return transport->Finish(works); }
    bool HasEnded() override {
      return std::ranges::all_of(works, [](const Started& started) {
        return started.socket && started.socket->HasEnded(started.message);
      });
    }

    std::shared_ptr<HostTransport> transport;
    Works works;
  };

  struct PendingSum : Pending {
    absl::Status Wait() override { return result.get(); }

    std::shared_ptr<HostTransport> transport;
    std::future<absl::Status> result;
  };

  struct Sum {
    at::Tensor tensor;
    std::promise<absl::Status> result;
  };

  std::shared_ptr<LocalSocket> SocketTo(int peer) const {
    const auto found = sockets_.find(peer);
    return found == sockets_.end() ? nullptr : found->second;
  }

  // Both ends know a message's size, so they choose the same way for it.
  absl::Status Start(absl::Span<const Transfer> group, int tag, Works& works) {
    PIPELOOM_RETURN_IF_ERROR(Error());
    for (const Transfer& transfer : group) {
      const absl::Status status = Catching([&] {
        if (tag == kMessageTag &&
            transfer.tensor.nbytes() <= LocalSocket::kMostBytes) {
          if (const auto socket = SocketTo(transfer.peer)) {
            if (transfer.direction == Transfer::Direction::kSend)
              return socket->Send(transfer.tensor);
            works.push_back({nullptr, transfer.peer, socket,
                             socket->Expect(transfer.tensor)});
            return absl::OkStatus();
          }
        }
        const std::lock_guard lock(issue_mutex_);
        // Gloo moves any dtype as bytes by itself.
        works.push_back({Issue(transfer, tag, !gloo_), transfer.peer});
        return absl::OkStatus();
      });
      if (!status.ok()) return Fail(transfer.peer, status);
    }
    return absl::OkStatus();
  }

  // Waits for `works`, and empties the list unless that fails.
  absl::Status Finish(Works& works) {
    for (const Started& started : works) {
      if (started.socket) {
        PIPELOOM_RETURN_IF_ERROR(Error());
        const absl::Status status = started.socket->Await(started.message);
        if (!status.ok()) return Fail(started.peer, status);
      }
      if (!started.work) continue;
      {
        const std::lock_guard lock(mutex_);
        PIPELOOM_RETURN_IF_ERROR(Error());
        awaited_.push_back(started.work.get());
      }
      const absl::Status status = Catching([&] {
        return (gloo_ ? started.work->wait(kForever) : started.work->wait())
                   ? absl::OkStatus()
                   : absl::AbortedError("aborted");
      });
      {
        const std::lock_guard lock(mutex_);
        std::erase(awaited_, started.work.get());
      }
      if (!status.ok()) return Fail(started.peer, status);
    }
    works.clear();
    return absl::OkStatus();
  }

  // Keeps work that nobody waits for: a connection jams on a transfer whose
  // Work is gone.
  void Adopt(Works& works) {
    if (works.empty()) return;
    const std::lock_guard lock(mutex_);
    if (!stopped_) orphans_.append(works.begin(), works.end());
  }

  void Stop() override {
    if (gloo_) CloseGloo(*backend());
    Works dropped;
    const std::lock_guard lock(mutex_);
    stopped_ = true;
    dropped.swap(orphans_);
    for (const auto& [peer, socket] : sockets_) socket->Shut();
    ShutNeighbours(*this);
    const auto attempt = [](auto& target) {
      Catching([&] {
        target.abort();
        return absl::OkStatus();
      }).IgnoreError();
    };
    attempt(*backend());
    // Closing a connection does not wake the wait for a half-sent message.
    for (c10d::Work* work : awaited_) attempt(*work);
  }

  // Gloo's own all-reduce runs on a thread that nothing can wake from a
  // half-sent message. So large sums run on one of ours, in order of issue.
  std::unique_ptr<Pending> QueueSum(const at::Tensor& tensor) {
    if (!reducer_.joinable()) reducer_ = std::thread([this] { RunSums(); });
    auto pending = std::make_unique<PendingSum>();
    pending->transport = shared_from_this();
    const std::lock_guard lock(mutex_);
    sums_.push_back({tensor.detach()});
    pending->result = sums_.back().result.get_future();
    wake_reducer_.notify_one();
    return pending;
  }

  void RunSums() {
    std::unique_lock lock(mutex_);
    while (true) {
      wake_reducer_.wait(lock, [&] { return closing_ || !sums_.empty(); });
      if (sums_.empty()) return;
      Sum sum = std::move(sums_.front());
      lock.unlock();
      absl::Status status = Catching([&] { return SumByChunks(sum.tensor); });
      sum.tensor.reset();
      lock.lock();
      sums_.pop_front();
      sum.result.set_value(std::move(status));
    }
  }

  // Each rank sums one chunk in rank order, and then sends it to the others.
  absl::Status SumByChunks(const at::Tensor& tensor) {
    using enum Transfer::Direction;
    const c10::InferenceMode mode(tensor.is_inference());
    const std::vector<at::Tensor> chunks = tensor.view(-1).tensor_split(size());
    const at::Tensor& own = chunks[rank()];
    std::vector<at::Tensor> parts(size(), own);
    std::vector<Transfer> scatter;
    std::vector<Transfer> gather;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      parts[peer] = at::empty_like(own);
      scatter.push_back({kRecv, peer, parts[peer]});
      scatter.push_back({kSend, peer, chunks[peer]});
      gather.push_back({kRecv, peer, chunks[peer]});
      gather.push_back({kSend, peer, own});
    }
    PIPELOOM_RETURN_IF_ERROR(RunRound(scatter, kReduceTag));
    SumInOrder(parts, rank());
    return RunRound(gather, kReduceTag);
  }

  absl::Status RunRound(absl::Span<const Transfer> group, int tag) {
    Works works;
    absl::Status status = Start(group, tag, works);
    if (status.ok()) status = Finish(works);
    Adopt(works);
    return status;
  }

  const bool gloo_ = name() == "gloo";
  std::mutex issue_mutex_;

  std::mutex mutex_;
  // By peer. The thread that issues work changes it, and reads it with no lock.
  std::map<int, std::shared_ptr<LocalSocket>> sockets_;
  std::vector<c10d::Work*> awaited_;
  Works orphans_;
  bool stopped_ = false;
  // The one at the front is running.
  std::deque<Sum> sums_;
  bool closing_ = false;
  std::condition_variable wake_reducer_;
  std::thread reducer_;
};

}  // namespace

void SurviveBrokenPipes() {
  struct sigaction action = {};
  if (sigaction(SIGPIPE, nullptr, &action) != 0) return;
  if (action.sa_handler != SIG_DFL) return;
  // Unlike SIG_IGN, a handler is not inherited by the programs we start.
  action.sa_handler = [](int) {};
  action.sa_flags = SA_RESTART;
  sigaction(SIGPIPE, &action, nullptr);
}

void CloseGloo(c10d::Backend& backend) {
  // When any wait times out, Gloo closes all connections of the group.
  Catching([&] {
    std::vector<at::Tensor> list = {at::empty({1}, at::kByte)};
    backend.recvAnysource(list, kUnusedTag)->wait(std::chrono::milliseconds(1));
    return absl::OkStatus();
  }).IgnoreError();
}

std::shared_ptr<C10dTransport> MakeHostTransport(
    c10::intrusive_ptr<c10d::Backend> backend, std::vector<int> world_ranks,
    std::unique_ptr<AbortNotices> notices) {
  SurviveBrokenPipes();
  return std::make_shared<HostTransport>(
      std::move(backend), std::move(world_ranks), std::move(notices));
}

}  // namespace pipeloom::internal

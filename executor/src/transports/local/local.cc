#include "pipeloom/executor/transports/local.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "absl/strings/str_format.h"
#include "flight/cause.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/executor/transports/exchange.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {
namespace {

// The state of one Post(), under the group's mutex.
struct Progress {
  int remaining = 0;
  // A peer that left before it had done its part.
  std::optional<int> lost_peer;
};

// A transfer whose other end is not posted yet.
struct Offer {
  int rank = 0;
  at::Tensor tensor;
  std::shared_ptr<Progress> progress;
};

// What the ends share. Whoever posts the second end of a transfer copies it.
class Group {
 public:
  explicit Group(int size) : members_(size) {}

  int size() const { return static_cast<int>(members_.size()); }

  absl::Status Post(int rank, const Transfer& transfer,
                    const std::shared_ptr<Progress>& progress) {
    const bool send = transfer.direction == Transfer::Direction::kSend;
    const Link link = send ? Link{rank, transfer.peer}  //
                           : Link{transfer.peer, rank};
    std::unique_lock lock(mutex_);
    if (!reason_.ok()) return ErrorFor(rank);
    if (members_[transfer.peer].left) {
      progress->lost_peer = transfer.peer;
      return absl::OkStatus();
    }
    std::deque<Offer>& offers = offers_[link];
    if (offers.empty() || offers.front().rank == rank) {
      offers.push_back({rank, transfer.tensor, progress});
      return absl::OkStatus();
    }
    const Offer other = std::move(offers.front());
    offers.pop_front();
    lock.unlock();

    const at::Tensor& from = send ? transfer.tensor : other.tensor;
    const at::Tensor& to = send ? other.tensor : transfer.tensor;
    const absl::Status copied = Catching([&] { return Copy(link, from, to); });
    if (!copied.ok()) {
      Abort(rank, copied);
      return Health(rank);
    }
    lock.lock();
    --progress->remaining;
    const bool finished = --other.progress->remaining == 0;
    lock.unlock();
    if (finished) members_[other.rank].wake.notify_all();
    return absl::OkStatus();
  }

  absl::Status Wait(int rank, const Progress& progress) {
    std::unique_lock lock(mutex_);
    members_[rank].wake.wait(lock, [&] {
      return progress.remaining == 0 || progress.lost_peer || !reason_.ok();
    });
    if (progress.remaining == 0) return absl::OkStatus();
    if (!reason_.ok()) return ErrorFor(rank);
    return absl::UnavailableError(
        absl::StrFormat("rank %d has left the group, but rank %d waits for it",
                        *progress.lost_peer, rank));
  }

  absl::Status Health(int rank) {
    const std::lock_guard lock(mutex_);
    return reason_.ok() ? absl::OkStatus() : ErrorFor(rank);
  }

  void Abort(int rank, const absl::Status& reason) {
    // Freeing a tensor can run foreign code, so it waits for the unlock.
    std::map<Link, std::deque<Offer>> dropped;
    const std::lock_guard lock(mutex_);
    if (!reason_.ok()) return;
    reason_ = reason.ok() ? absl::CancelledError("aborted") : reason;
    first_to_abort_ = rank;
    dropped.swap(offers_);
    for (Member& member : members_) member.wake.notify_all();
  }

  void Leave(int rank) {
    std::vector<Offer> dropped;
    const std::lock_guard lock(mutex_);
    members_[rank].left = true;
    for (auto& [link, offers] : offers_) {
      if (link.source != rank && link.destination != rank) continue;
      for (Offer& offer : offers) {
        offer.progress->lost_peer = rank;
        members_[offer.rank].wake.notify_all();
        dropped.push_back(std::move(offer));
      }
      offers.clear();
    }
  }

  int first_to_abort() {
    const std::lock_guard lock(mutex_);
    return first_to_abort_;
  }

 private:
  struct Member {
    std::condition_variable wake;
    bool left = false;
  };

  static absl::Status Copy(Link link, const at::Tensor& from,
                           const at::Tensor& to) {
    if (from.nbytes() != to.nbytes()) {
      return flight::WithCause(
          absl::InvalidArgumentError(absl::StrFormat(
              "size mismatch: rank %d sends %d bytes, but rank %d receives %d",
              link.source, from.nbytes(), link.destination, to.nbytes())),
          flight::kWrongSize);
    }
    if (from.nbytes() > 0) {
      std::memcpy(to.mutable_data_ptr(), from.const_data_ptr(), from.nbytes());
    }
    return absl::OkStatus();
  }

  absl::Status ErrorFor(int rank) const {
    return rank == first_to_abort_ ? reason_
                                   : PeerAbortError(first_to_abort_, reason_);
  }

  std::mutex mutex_;
  std::vector<Member> members_;
  // All the offers on one link come from one of its ends.
  std::map<Link, std::deque<Offer>> offers_;
  absl::Status reason_;
  int first_to_abort_ = 0;
};

class LocalPending : public Pending {
 public:
  LocalPending(std::shared_ptr<Group> group, int rank,
               std::shared_ptr<Progress> progress)
      : group_(std::move(group)), rank_(rank), progress_(std::move(progress)) {}

  absl::Status Wait() override { return group_->Wait(rank_, *progress_); }

 private:
  std::shared_ptr<Group> group_;
  int rank_;
  std::shared_ptr<Progress> progress_;
};

class LocalTransport : public Transport {
 public:
  LocalTransport(std::shared_ptr<Group> group, int rank)
      : group_(std::move(group)), rank_(rank) {}
  ~LocalTransport() override { group_->Leave(rank_); }

  std::string name() const override { return "local"; }
  int rank() const override { return rank_; }
  int size() const override { return group_->size(); }
  c10::Device device() const override { return c10::kCPU; }

  absl::StatusOr<std::unique_ptr<Pending>> Post(
      absl::Span<const Transfer> group) override {
    PIPELOOM_RETURN_IF_ERROR(CheckTransfers(*this, group));
    auto progress = std::make_shared<Progress>();
    progress->remaining = static_cast<int>(group.size());
    for (const Transfer& transfer : group) {
      PIPELOOM_RETURN_IF_ERROR(group_->Post(rank_, transfer, progress));
    }
    return std::make_unique<LocalPending>(group_, rank_, std::move(progress));
  }

  absl::StatusOr<std::unique_ptr<Pending>> AllReduce(
      const at::Tensor& tensor, absl::Span<const int> ranks) override {
    PIPELOOM_RETURN_IF_ERROR(Health());
    return AllReduceByExchange(*this, tensor, ranks);
  }

  absl::Status Health() override { return group_->Health(rank_); }
  void Abort(const absl::Status& reason) override {
    group_->Abort(rank_, reason);
  }

 private:
  std::shared_ptr<Group> group_;
  int rank_;
};

}  // namespace

std::vector<std::shared_ptr<Transport>> MakeLocalTransports(int size) {
  const auto group = std::make_shared<Group>(std::max(size, 0));
  std::vector<std::shared_ptr<Transport>> ends(group->size());
  for (int rank = 0; rank < size; ++rank) {
    ends[rank] = std::make_shared<LocalTransport>(group, rank);
  }
  return ends;
}

absl::Status RunLocalRanks(
    int size,
    const std::function<absl::Status(std::shared_ptr<Transport>)>& body) {
  if (size < 1) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a group needs at least 1 rank, not %d", size));
  }
  const auto group = std::make_shared<Group>(size);
  std::vector<absl::Status> results(size);
  const auto run = [&](int rank) {
    // The end outlives the abort, so that peers see the cause, not its exit.
    const auto end = std::make_shared<LocalTransport>(group, rank);
    results[rank] = Catching([&] { return body(end); });
    if (!results[rank].ok()) end->Abort(results[rank]);
  };
  std::vector<std::thread> threads;
  const absl::Status started = Catching([&] {
    for (int rank = 0; rank < size; ++rank) threads.emplace_back(run, rank);
    return absl::OkStatus();
  });
  if (!started.ok()) group->Abort(static_cast<int>(threads.size()), started);
  for (std::thread& thread : threads) thread.join();

  absl::Status first = started;
  first.Update(results[group->first_to_abort()]);
  for (const absl::Status& result : results) first.Update(result);
  return first;
}

}  // namespace pipeloom

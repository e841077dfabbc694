#include "pipeloom/executor/transports/gloo.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <numeric>
#include <utility>

#ifndef USE_C10D_GLOO
#define USE_C10D_GLOO
#endif
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "absl/strings/str_format.h"
#include "executor/src/transports/c10d/c10d_host.h"
#include "executor/src/transports/meeting.h"
#include "executor/src/transports/timeout.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {
namespace {

using Clock = std::chrono::steady_clock;
using Work = c10::intrusive_ptr<c10d::Work>;
using std::chrono::milliseconds;

constexpr int64_t kNoticeBytes = 2048;
// How long a peer that does not answer can hold up an abort, and a clean exit.
constexpr milliseconds kAbortPatience(300);
constexpr milliseconds kExitPatience(5000);

bool Finishes(const Work& work, milliseconds patience) {
  return Catching([&] {
           return work->wait(std::max(patience, milliseconds(1)))
                      ? absl::OkStatus()
                      : absl::AbortedError("");
         })
      .ok();
}

// A rank's last words to its peers. Both kinds are half posted from the start,
// so Gloo's I/O thread completes them whatever the peer's own thread is doing.
//
//  - A notice, for which each rank has a receive posted.
//  - A token, which each rank offers. The request for it travels behind all
//    earlier data, so its arrival proves that data delivered. Without that
//    proof, closing a connection could discard a message already counted sent.
class Farewell : public internal::AbortNotices {
 public:
  explicit Farewell(c10::intrusive_ptr<c10d::Backend> backend)
      : backend_(std::move(backend)), peers_(backend_->getSize()) {
    ForEachPeer([&](int rank, Peer& peer) {
      peer.notice = {at::zeros({kNoticeBytes}, at::kByte)};
      peer.hearing = backend_->recv(peer.notice, rank, internal::kNoticeTag);
      std::vector<at::Tensor> token = {at::zeros({1}, at::kByte)};
      peer.offering = backend_->send(token, rank, internal::kFlushTag);
    });
  }

  ~Farewell() override {
    if (!flushed_) Flush(kExitPatience);
    internal::CloseGloo(*backend_);
  }

  void Publish(const std::string& text) override {
    ForEachPeer([&](int rank, Peer& peer) {
      std::vector<at::Tensor> notice = {at::zeros({kNoticeBytes}, at::kByte)};
      text.copy(static_cast<char*>(notice[0].data_ptr()), kNoticeBytes - 1);
      peer.telling = backend_->send(notice, rank, internal::kNoticeTag);
    });
    Flush(kAbortPatience);
  }

  // Gloo cannot tell whether a receive has finished without waiting for it.
  std::optional<std::string> Peek() override { return std::nullopt; }

  std::optional<std::string> Fetch(int rank) override {
    if (rank < 0 || !peers_[rank].hearing) return std::nullopt;
    // That connection is closed, so the wait ends at once either way.
    if (!Finishes(peers_[rank].hearing, kAbortPatience)) return std::nullopt;
    const auto* text = static_cast<char*>(peers_[rank].notice[0].data_ptr());
    return std::string(text, strnlen(text, kNoticeBytes));
  }

 private:
  struct Peer {
    std::vector<at::Tensor> notice;
    Work hearing, telling, offering, requesting;
  };

  // A peer that is gone makes `visit` throw, and is passed over.
  template <typename Visitor>
  void ForEachPeer(Visitor visit) {
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      if (rank == backend_->getRank()) continue;
      Catching([&] {
        visit(rank, peers_[rank]);
        return absl::OkStatus();
      }).IgnoreError();
    }
  }

  void Flush(milliseconds patience) {
    flushed_ = true;
    ForEachPeer([&](int rank, Peer& peer) {
      std::vector<at::Tensor> token = {at::empty({1}, at::kByte)};
      peer.requesting = backend_->recv(token, rank, internal::kFlushTag);
    });
    const Clock::time_point deadline = Clock::now() + patience;
    ForEachPeer([&](int /*rank*/, Peer& peer) {
      if (!peer.requesting) return;
      Finishes(peer.requesting,
               std::chrono::ceil<milliseconds>(deadline - Clock::now()));
    });
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
  std::vector<Peer> peers_;
  bool flushed_ = false;
};

std::shared_ptr<gloo::transport::Device> MakeDevice(const World& world,
                                                    std::string interface) {
  using Gloo = c10d::ProcessGroupGloo;
  if (const char* names = std::getenv("GLOO_SOCKET_IFNAME");
      interface.empty() && names != nullptr) {
    interface.assign(names, std::strcspn(names, ","));
  }
  if (!interface.empty()) return Gloo::createDeviceForInterface(interface);
  return world.single_host ? Gloo::createDeviceForHostname("127.0.0.1")
                           : Gloo::createDefaultDevice();
}

}  // namespace

absl::StatusOr<std::shared_ptr<C10dTransport>> MakeGlooTransport(
    const World& world, const GlooOptions& options) {
  std::vector<int> ranks = options.ranks;
  if (ranks.empty()) {
    ranks.resize(std::max(world.size, 0));
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  return Catching([&]() -> absl::StatusOr<std::shared_ptr<C10dTransport>> {
    internal::SurviveBrokenPipes();
    auto settings = c10d::ProcessGroupGloo::Options::create(
        internal::Bounded(options.timeout));
    settings->devices = {MakeDevice(world, options.interface)};
    settings->threads = 1;
    settings->global_ranks_in_group.assign(ranks.begin(), ranks.end());
    PIPELOOM_ASSIGN_OR_RETURN(const auto store,
                              internal::Meet(world, ranks, options.timeout));
    const auto rank = std::ranges::find(ranks, world.rank) - ranks.begin();
    const c10::intrusive_ptr<c10d::Backend> backend =
        c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, ranks.size(),
                                                    settings);
    auto farewell = std::make_unique<Farewell>(backend);
    // A group's first collective enters it in PyTorch's flight recorder with no
    // lock, and ranks may be threads of one process.
    static std::mutex entering;
    std::unique_lock lock(entering);
    const auto barrier = backend->barrier();
    lock.unlock();
    // Afterwards all have their last words posted, and none needs the store.
    barrier->wait();
    return internal::MakeHostTransport(backend, ranks, std::move(farewell));
  });
}

absl::StatusOr<std::shared_ptr<C10dTransport>> MakeGlooTransport(
    const GlooOptions& options) {
  PIPELOOM_ASSIGN_OR_RETURN(const World world,
                            WorldFromEnvironment(options.timeout));
  return MakeGlooTransport(world, options);
}

}  // namespace pipeloom

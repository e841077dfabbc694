#include "pipeloom/executor/transports/c10d.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/executor/transports/c10d_base.h"
#include "pipeloom/executor/transports/exchange.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {
namespace internal {
namespace {

// Drops the source location that starts Gloo's errors, and the general advice
// that ends them.
std::string Trimmed(const absl::Status& error) {
  std::string text(error.message());
  const size_t location_end = text.find("] ");
  if (text.starts_with('[') && location_end != std::string::npos) {
    text.erase(0, location_end + 2);
  }
  return text.substr(0, text.find(". This is typically caused"));
}

}  // namespace

absl::Status C10dBase::Error() {
  if (!failed_.load(std::memory_order_acquire)) return absl::OkStatus();
  const std::lock_guard lock(error_mutex_);
  return error_;
}

absl::Status C10dBase::Note(const absl::Status& error, bool is_notice) {
  const std::lock_guard lock(error_mutex_);
  if (error_.ok()) {
    error_ = error;
    error_is_notice_ = is_notice;
    failed_.store(true, std::memory_order_release);
  }
  return error_;
}

absl::Status C10dBase::Health() {
  if (notices_ != nullptr) {
    if (const std::optional<std::string> notice = notices_->Peek()) {
      return Note(absl::AbortedError(*notice), /*is_notice=*/true);
    }
  }
  return Error();
}

absl::Status C10dBase::Fail(int peer, const absl::Status& error) {
  const std::lock_guard lock(abort_mutex_);
  PIPELOOM_RETURN_IF_ERROR(Error());
  if (notices_ != nullptr) {
    if (const std::optional<std::string> notice = notices_->Fetch(peer)) {
      return Note(absl::AbortedError(*notice), /*is_notice=*/true);
    }
  }
  return Note(absl::UnavailableError(absl::StrCat(
                  "lost the ", name(), " connection to ",
                  peer < 0 ? "the group" : absl::StrCat("rank ", peer), ": ",
                  Trimmed(error))),
              /*is_notice=*/false);
}

void C10dBase::Abort(const absl::Status& reason) {
  const std::lock_guard lock(abort_mutex_);
  if (std::exchange(aborted_, true)) return;
  const absl::Status error =
      Note(reason.ok() ? absl::CancelledError("aborted") : reason,
           /*is_notice=*/false);
  if (notices_ != nullptr) {
    // A peer's notice is passed on as it is, so that it still names that peer.
    notices_->Publish(std::string(
        (error_is_notice_ ? error : PeerAbortError(rank(), error)).message()));
  }
  Stop();
}

c10::intrusive_ptr<c10d::Work> C10dBase::Issue(const Transfer& transfer,
                                               int tag, bool as_bytes) {
  const at::Tensor& tensor = transfer.tensor;
  std::vector<at::Tensor> list = {
      as_bytes
          ? tensor.detach().as_strided({tensor.numel()}, {1}).view(at::kByte)
          : tensor};
  return transfer.direction == Transfer::Direction::kSend
             ? backend_->send(list, transfer.peer, tag)
             : backend_->recv(list, transfer.peer, tag);
}

bool C10dBase::IsNativelySummed(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  return tensor.numel() > 0 &&
         (type == at::kFloat || type == at::kDouble || type == at::kHalf ||
          type == at::kBFloat16 || type == at::kInt || type == at::kLong);
}

namespace {

// A backend orders each call after the current stream, and Work::wait() orders
// the current stream after the call. So under one stream they run in order.
class StreamTransport : public C10dBase {
 public:
  StreamTransport(c10::intrusive_ptr<c10d::Backend> backend,
                  std::vector<int> world_ranks,
                  std::unique_ptr<AbortNotices> notices, c10::Stream stream)
      : C10dBase(std::move(backend), std::move(world_ranks),
                 std::move(notices)),
        stream_(stream),
        reports_errors_(Catching([&] {
                          this->backend()->getError();
                          return absl::OkStatus();
                        }).ok()) {}

  c10::Device device() const override { return stream_.device(); }
  std::optional<c10::Stream> stream() const override { return stream_; }

  absl::Status Connect(absl::Span<const Link> links) override {
    return Catching([&]() -> absl::Status {
      const c10::StreamGuard guard(stream_);
      const at::Tensor token = at::zeros({1}, at::TensorOptions(device()));
      // A backend may make its communicator at first use, which takes everyone.
      std::vector<int> everyone(size());
      std::iota(everyone.begin(), everyone.end(), 0);
      PIPELOOM_RETURN_IF_ERROR(AllReduce(token, everyone).status());
      for (const Link& link : links) {
        if (link.source != rank() && link.destination != rank()) continue;
        const Transfer transfer =
            link.source == rank()
                ? Transfer{Transfer::Direction::kSend, link.destination, token}
                : Transfer{Transfer::Direction::kRecv, link.source, token};
        PIPELOOM_RETURN_IF_ERROR(Post({transfer}).status());
      }
      return absl::OkStatus();
    });
  }

  absl::StatusOr<std::unique_ptr<Pending>> Post(
      absl::Span<const Transfer> group) override {
    PIPELOOM_RETURN_IF_ERROR(CheckTransfers(*this, group));
    return Enqueue([&] {
      // Even a lone transfer is coalesced: ProcessGroupNCCL would otherwise put
      // it on a communicator of its own, which a grouped peer would not use.
      const bool coalesce = !group.empty() && backend()->supportsCoalescing();
      Works works;
      if (coalesce) backend()->startCoalescing();
      try {
        for (const Transfer& transfer : group) {
          works.push_back(Issue(transfer, kMessageTag, /*as_bytes=*/true));
        }
      } catch (...) {
        // An NCCL group left open would swallow this thread's later calls, even
        // the abort.
        if (coalesce) backend()->endCoalescing();
        throw;
      }
      if (coalesce) works = {backend()->endCoalescing()};
      return works;
    });
  }

  absl::StatusOr<std::unique_ptr<Pending>> AllReduce(
      const at::Tensor& tensor, absl::Span<const int> ranks) override {
    PIPELOOM_RETURN_IF_ERROR(Error());
    PIPELOOM_RETURN_IF_ERROR(CheckAllReduce(*this, tensor, ranks));
    if (std::ssize(ranks) < size() || !IsNativelySummed(tensor)) {
      return AllReduceByExchange(*this, tensor, ranks);
    }
    return Enqueue([&] {
      std::vector<at::Tensor> list = {tensor};
      return Works{backend()->allreduce(list)};
    });
  }

  absl::Status Health() override {
    PIPELOOM_RETURN_IF_ERROR(C10dBase::Health());
    if (!reports_errors_) return absl::OkStatus();
    const absl::Status status = Catching([&] {
      const c10d::ErrorType error = backend()->getError();
      if (error == c10d::ErrorType::SUCCESS) return absl::OkStatus();
      return absl::UnavailableError(error == c10d::ErrorType::TIMEOUT
                                        ? "the backend's own timeout passed"
                                        : "the backend reports an error");
    });
    return status.ok() ? status : Fail(-1, status);
  }

 private:
  using Works = std::vector<c10::intrusive_ptr<c10d::Work>>;

  template <typename Start>
  absl::StatusOr<std::unique_ptr<Pending>> Enqueue(Start start) {
    PIPELOOM_RETURN_IF_ERROR(Error());
    const absl::Status status = Catching([&] {
      const c10::StreamGuard guard(stream_);
      for (const auto& work : start()) {
        if (work && !work->wait()) return absl::AbortedError("aborted");
      }
      return absl::OkStatus();
    });
    if (!status.ok()) return Fail(-1, status);
    return std::unique_ptr<Pending>();
  }

  void Stop() override {
    Catching([&] {
      backend()->abort();
      return absl::OkStatus();
    }).IgnoreError();
  }

  const c10::Stream stream_;
  // Not every backend implements getError().
  const bool reports_errors_;
};

std::vector<int> WorldRanksOf(c10d::Backend& backend) {
  std::vector<int> ranks;
  // Not every backend has options.
  Catching([&] {
    if (const auto options = backend.getBackendOptions()) {
      ranks.assign(options->global_ranks_in_group.begin(),
                   options->global_ranks_in_group.end());
    }
    return absl::OkStatus();
  }).IgnoreError();
  if (std::ssize(ranks) != backend.getSize()) ranks.clear();
  return ranks;
}

}  // namespace
}  // namespace internal

absl::StatusOr<std::shared_ptr<C10dTransport>> MakeC10dTransport(
    c10::intrusive_ptr<c10d::Backend> backend, C10dOptions options) {
  if (!backend) return absl::InvalidArgumentError("the c10d backend is null");
  if (options.world_ranks.empty()) {
    options.world_ranks = internal::WorldRanksOf(*backend);
  } else if (std::ssize(options.world_ranks) != backend->getSize()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("world_ranks lists %d ranks, but the backend has %d",
                        options.world_ranks.size(), backend->getSize()));
  }
  return Catching([&]() -> absl::StatusOr<std::shared_ptr<C10dTransport>> {
    const c10::Device device = options.device;
    if (!device.is_cpu() && backend->getBackendName() == "gloo") {
      return absl::InvalidArgumentError(absl::StrCat(
          "Gloo sends only CPU tensors, not those on ", device.str()));
    }
    if (!device.is_cpu() && !device.has_index()) {
      return absl::InvalidArgumentError(
          absl::StrCat("the device \"", device.str(), "\" needs an index"));
    }
    std::unique_ptr<internal::AbortNotices> notices;
    if (options.store) {
      notices = internal::MakeStoreNotices(*options.store, backend->getRank());
    }
    if (device.is_cpu()) {
      return internal::MakeHostTransport(std::move(backend),
                                         std::move(options.world_ranks),
                                         std::move(notices));
    }
    return std::make_shared<internal::StreamTransport>(
        std::move(backend), std::move(options.world_ranks), std::move(notices),
        c10::impl::VirtualGuardImpl(device.type())
            .getNewStream(device, /*priority=*/-1));
  });
}

}  // namespace pipeloom

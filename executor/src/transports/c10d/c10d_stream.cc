#include "executor/src/transports/c10d/c10d_stream.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <numeric>
#include <utility>

#include "pipeloom/executor/catch.h"
#include "pipeloom/executor/transports/exchange.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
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

}  // namespace

std::shared_ptr<C10dTransport> MakeStreamTransport(
    c10::intrusive_ptr<c10d::Backend> backend, std::vector<int> world_ranks,
    std::unique_ptr<AbortNotices> notices, c10::Device device) {
  return std::make_shared<StreamTransport>(
      std::move(backend), std::move(world_ranks), std::move(notices),
      c10::impl::VirtualGuardImpl(device.type())
          .getNewStream(device, /*priority=*/-1));
}

}  // namespace pipeloom::internal

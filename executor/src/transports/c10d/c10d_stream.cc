#include "executor/src/transports/c10d/c10d_stream.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <list>
#include <numeric>
#include <random>
#include <string>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "executor/src/transports/abort_support.h"
#include "executor/src/transports/gloo/host_channel.h"
#include "executor/src/transports/meeting.h"
#include "executor/src/transports/timeout.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/executor/transports/exchange.h"
#include "pipeloom/executor/transports/nccl_api.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

// For a backend of our own to flush its work and close.
constexpr std::chrono::seconds kShutdownWait(30);
constexpr std::chrono::milliseconds kHealthPoll(20);

// The bytes of `tensor`, in a storage that the allocator does not know. A
// backend names each tensor to recordStream, after which the reuse of its
// memory would depend on timing. The caller keeps it alive instead.
at::Tensor Unrecorded(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  return at::for_blob(storage.mutable_data(),
                      {static_cast<int64_t>(storage.nbytes())})
      .options(at::dtype(at::kByte).device(tensor.device()))
      .target_device(tensor.device())
      .make_tensor()
      .narrow(0, tensor.storage_offset() * tensor.element_size(),
              static_cast<int64_t>(tensor.nbytes()));
}

std::vector<int> MembersOf(const C10dOptions& options, std::vector<int> ranks) {
  if (options.world_ranks.empty()) return ranks;
  for (int& rank : ranks) rank = options.world_ranks[rank];
  return ranks;
}

// A backend orders each call after the current stream, and Work::wait() orders
// the current stream after the call. So under one stream they run in order.
class StreamTransport : public C10dBase {
 public:
  // It owns `backend`, unless that is `trainers`, which may be null.
  StreamTransport(BackendPtr backend, BackendPtr trainers, C10dOptions options,
                  std::shared_ptr<AbortNotices> notices)
      : C10dBase(std::move(backend), options.world_ranks, std::move(notices)),
        trainers_(std::move(trainers)),
        options_(std::move(options)),
        stream_(c10::impl::VirtualGuardImpl(options_.device.type())
                    .getNewStream(options_.device, /*priority=*/-1)),
        reports_errors_(Catching([&] {
                          this->backend()->getError();
                          return absl::OkStatus();
                        }).ok()) {}

  ~StreamTransport() override {
    if (backend() == trainers_ || !aborts_.empty()) return;
    const Errand shutdown(device(), [own = backend()] { own->shutdown(); });
    if (!shutdown.EndsWithin(kShutdownWait)) AbortBackend(backend());
  }

  c10::Device device() const override { return stream_.device(); }
  std::optional<c10::Stream> stream() const override { return stream_; }

  const void* origin() const override {
    return trainers_ ? trainers_.get() : backend().get();
  }

  absl::Status CheckOverlap() const override {
    if (rules() != nullptr) return rules()->CheckOverlap();
    if (!name().starts_with("nccl")) return absl::OkStatus();
    const auto api = SystemNcclApi();
    const absl::Status ordered =
        api.ok() ? (*api)->CheckImplicitLaunchOrder() : api.status();
    return ordered.ok() ? ordered : UnorderedCommunicators(ordered);
  }

  void AdoptThread() const override {
    if (rules() != nullptr) return rules()->AdoptThread();
    if (!device().is_cuda()) return;
    if (const auto api = SystemNcclApi(); api.ok())
      (*api)->AllowQueriesDuringCapture(device());
  }

  TransportFeatures features() const override {
    return {.links = options_.new_backend != nullptr,
            .host_channel = options_.store != nullptr};
  }

  absl::StatusOr<std::string> NewLinkId() override {
    std::random_device random;
    return absl::StrCat("pipeloom/link/", random(), "-", random());
  }

  absl::StatusOr<std::shared_ptr<Transport>> OpenLink(
      Link link, const std::string& id) override {
    if (!options_.new_backend) return Transport::OpenLink(link, id);
    using Opened = absl::StatusOr<std::shared_ptr<Transport>>;
    const auto result = std::make_shared<Opened>();
    const auto open = [id, options = options_, sends = link.source == rank(),
                       link, heard = Overhear(notices())]() -> Opened {
      auto opened = std::make_shared<StreamTransport>(
          options.new_backend(
              c10::make_intrusive<c10d::PrefixStore>(id, options.store),
              sends ? 0 : 1,
              MembersOf(options, {link.source, link.destination})),
          nullptr, C10dOptions{.device = options.device}, heard);
      opened->SuspendTimeout(true);
      // A backend may make its communicator only now.
      PIPELOOM_RETURN_IF_ERROR(opened->Connect({{0, 1}}));
      return opened;
    };
    // Nothing gets a thread out of a backend that waits for its peer to start.
    const Errand errand(device(), [=] { *result = Catching(open); });
    while (!errand.EndsWithin(kHealthPoll)) PIPELOOM_RETURN_IF_ERROR(Health());
    return std::move(*result);
  }

  absl::StatusOr<std::shared_ptr<Transport>> OpenHostChannel() override {
    if (!options_.store) return Transport::OpenHostChannel();
    return OpenGlooBeside(*this, options_.store, options_.timeout);
  }

  // ProcessGroupNCCL gives each work the timeout that its options hold just
  // then, counts it from the enqueue, and ends the process when it has passed.
  void SuspendTimeout(bool suspended) override {
    suspensions_ += suspended ? 1 : -1;
    if (suspensions_ != (suspended ? 1 : 0) || !settings_) return;
    if (suspended) own_timeout_ = settings_->timeout;
    settings_->timeout =
        suspended ? Bounded(std::chrono::milliseconds::max()) : own_timeout_;
  }

  absl::Status Connect(absl::Span<const Link> links) override {
    return Catching([&]() -> absl::Status {
      const c10::StreamGuard guard(stream_);
      const at::Tensor token = at::zeros({1}, at::TensorOptions(device()));
      // A backend may make its communicator at first use, which takes everyone.
      // A link's one message does.
      if (trainers_) PIPELOOM_RETURN_IF_ERROR(Sum({token}).status());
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
    // Even a lone transfer is coalesced: ProcessGroupNCCL would otherwise put
    // it on a communicator of its own, which a grouped peer would not use.
    return Enqueue(!group.empty(), [&](Works& works) {
      for (const auto& [direction, peer, tensor] : group) {
        posted_.Add(tensor);
        works.push_back(Issue({direction, peer, Unrecorded(tensor)},
                              kMessageTag,
                              /*as_bytes=*/false));
      }
    });
  }

  absl::StatusOr<std::unique_ptr<Pending>> AllReduce(
      const at::Tensor& tensor, absl::Span<const int> ranks) override {
    PIPELOOM_RETURN_IF_ERROR(Error());
    PIPELOOM_RETURN_IF_ERROR(CheckAllReduce(*this, tensor, ranks));
    if (std::ssize(ranks) < size() || !IsNativelySummed(tensor)) {
      return AllReduceByExchange(*this, tensor, ranks);
    }
    return Sum({tensor});
  }

  absl::Status AllReduceTogether(
      absl::Span<const at::Tensor> tensors) override {
    for (const at::Tensor& tensor : tensors) {
      if (!IsSummable(*this, tensor) || !IsNativelySummed(tensor))
        return Transport::AllReduceTogether(tensors);
    }
    return Sum(tensors).status();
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

  const C10dBackendRules* rules() const {
    return dynamic_cast<const C10dBackendRules*>(backend().get());
  }

  absl::StatusOr<std::unique_ptr<Pending>> Sum(
      absl::Span<const at::Tensor> tensors) {
    return Enqueue(tensors.size() > 1, [&](Works& works) {
      for (const at::Tensor& tensor : tensors) {
        std::vector<at::Tensor> list = {tensor};
        works.push_back(backend()->allreduce(list));
      }
    });
  }

  // `start(works)` makes the backend's calls.
  template <typename Start>
  absl::StatusOr<std::unique_ptr<Pending>> Enqueue(bool together, Start start) {
    PIPELOOM_RETURN_IF_ERROR(Error());
    const absl::Status status = Catching([&] {
      const c10::StreamGuard guard(stream_);
      const bool coalesce = together && backend()->supportsCoalescing();
      Works works;
      if (coalesce) backend()->startCoalescing();
      try {
        start(works);
      } catch (...) {
        // An NCCL group left open would swallow this thread's later calls, even
        // the abort.
        if (coalesce) backend()->endCoalescing();
        throw;
      }
      if (coalesce) works = {backend()->endCoalescing()};
      for (const auto& work : works) {
        if (work && !work->wait()) return absl::AbortedError("aborted");
      }
      return absl::OkStatus();
    });
    if (!status.ok()) return Fail(-1, status);
    return std::unique_ptr<Pending>();
  }

  // ProcessGroupNCCL's abort can wait for its whole timeout.
  void AbortBackend(const BackendPtr& target) {
    aborts_.emplace_back(
        device(), [target, in_flight = posted_.Hold()] { target->abort(); });
  }

  void Stop() override {
    AbortBackend(backend());
    if (trainers_ && trainers_ != backend()) AbortBackend(trainers_);
    aborts_.front().EndsWithin(kAbortWait);
  }

  const BackendPtr trainers_;
  const C10dOptions options_;
  const c10::Stream stream_;
  // Not every backend implements getError().
  const bool reports_errors_;
  // Nor has every one options.
  const c10::intrusive_ptr<c10d::Backend::Options> settings_ =
      Catching(
          [&]() -> absl::StatusOr<c10::intrusive_ptr<c10d::Backend::Options>> {
            return backend()->getBackendOptions();
          })
          .value_or(nullptr);
  int suspensions_ = 0;
  std::chrono::milliseconds own_timeout_{};
  PostedMemory posted_;
  std::list<Errand> aborts_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<C10dTransport>> MakeStreamTransport(
    BackendPtr backend, C10dOptions options,
    std::unique_ptr<AbortNotices> notices) {
  BackendPtr own = backend;
  if (options.new_backend) {
    const World world = {.store = options.store,
                         .rank = backend->getRank(),
                         .size = backend->getSize()};
    std::vector<int> ranks(world.size);
    std::iota(ranks.begin(), ranks.end(), 0);
    PIPELOOM_ASSIGN_OR_RETURN(const auto store,
                              Meet(world, ranks, options.timeout));
    own = options.new_backend(store, world.rank, MembersOf(options, ranks));
  }
  return std::make_shared<StreamTransport>(std::move(own), std::move(backend),
                                           std::move(options),
                                           std::move(notices));
}

}  // namespace pipeloom::internal

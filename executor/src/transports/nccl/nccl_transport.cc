#include "executor/src/transports/nccl/nccl_transport.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "executor/src/transports/abort_support.h"
#include "executor/src/transports/gloo/host_channel.h"
#include "executor/src/transports/nccl/nccl_communicator.h"
#include "executor/src/transports/timeout.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/executor/transports/exchange.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

constexpr std::chrono::milliseconds kNoticePoll(100);

// The type in which NCCL sums `type`: itself, if NCCL has it.
at::ScalarType SumType(at::ScalarType type) {
  switch (type) {
    case at::kByte:
    case at::kChar:
    case at::kInt:
    case at::kHalf:
    case at::kBFloat16:
    case at::kDouble:
      return type;
    default:
      return c10::isFloatingType(type) ? at::kFloat : at::kLong;
  }
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(NcclParts parts, c10::Stream stream, bool is_link)
      : parts_(std::move(parts)),
        stream_(stream),
        is_link_(is_link),
        comm_(parts_.options.api, parts_.comm, stream.device(),
              parts_.aborted != nullptr) {}

  // Does not wait for the peers.
  static absl::StatusOr<std::shared_ptr<NcclTransport>> Begin(
      NcclParts parts, const NcclUniqueId& id, bool is_link) {
    NcclApi& api = *parts.options.api;
    PIPELOOM_ASSIGN_OR_RETURN(const c10::Stream stream,
                              api.AcquireStream(*parts.options.device));
    if (parts.comm == nullptr) {
      const absl::StatusOr<NcclComm> comm = api.CommInitRank(id, parts.info);
      if (!comm.ok()) {
        api.ReleaseStream(stream);
        if (parts.notices) {
          parts.notices->Publish(std::string(
              PeerAbortError(parts.info.rank, comm.status()).message()));
        }
        return comm.status();
      }
      parts.comm = *comm;
    }
    return std::make_shared<NcclTransport>(std::move(parts), stream, is_link);
  }

  ~NcclTransport() override {
    const absl::Status closed = Catching([&] {
      const auto deadline = After(parts_.options.close_timeout);
      PIPELOOM_RETURN_IF_ERROR(Health());
      PIPELOOM_RETURN_IF_ERROR(Drain(deadline));
      return parts_.aborted ? absl::OkStatus() : comm_.Close(deadline);
    });
    if (closed.ok()) {
      comm_.api().ReleaseStream(stream_);
    } else {
      // The stream may never drain, so nobody else gets it.
      Abort(closed);
    }
  }

  absl::Status AwaitStart() {
    const auto deadline = After(parts_.options.timeout);
    absl::Status status;
    // Only the store tells of a peer that could not even begin.
    do {
      status = Explain(comm_.Settle(std::min(deadline, After(kNoticePoll))));
    } while (absl::IsDeadlineExceeded(status) && Health().ok() &&
             std::chrono::steady_clock::now() < deadline);
    if (absl::IsDeadlineExceeded(status) && !Health().ok()) status = Health();
    if (absl::IsDeadlineExceeded(status)) {
      status = absl::DeadlineExceededError(absl::StrFormat(
          "rank %d of %d did not get its NCCL communicator within %g s; has "
          "every rank started, with the same id?",
          rank(), size(), parts_.options.timeout.count() / 1e3));
    }
    if (!status.ok()) Abort(status);
    return status;
  }

  std::string name() const override { return "nccl"; }
  int rank() const override { return parts_.info.rank; }
  int size() const override { return parts_.info.size; }
  c10::Device device() const override { return stream_.device(); }
  std::optional<c10::Stream> stream() const override { return stream_; }
  std::vector<int> world_ranks() const override { return parts_.options.ranks; }

  const void* origin() const override {
    return parts_.origin != nullptr ? parts_.origin : this;
  }

  absl::Status CheckOverlap() const override {
    if (parts_.options.allow_unordered_communicators) return absl::OkStatus();
    absl::Status ordered = comm_.api().CheckImplicitLaunchOrder();
    if (ordered.ok()) return ordered;
    return UnorderedCommunicators(ordered);
  }

  TransportFeatures features() const override {
    return {.links = true, .host_channel = parts_.store != nullptr};
  }

  absl::StatusOr<std::string> NewLinkId() override {
    return Catching([&]() -> absl::StatusOr<std::string> {
      const c10::DeviceGuard guard(device());
      PIPELOOM_ASSIGN_OR_RETURN(const NcclUniqueId id,
                                comm_.api().GetUniqueId());
      return std::string(id.data(), id.size());
    });
  }

  absl::StatusOr<std::shared_ptr<Transport>> OpenLink(
      Link link, const std::string& bytes) override {
    NcclUniqueId id = {};
    bytes.copy(id.data(), id.size());
    NcclParts parts = {.options = parts_.options,
                       .info = {link.source == rank() ? 0 : 1, 2,
                                device().index(), parts_.options.max_blocks},
                       .notices = Overhear(parts_.notices)};
    parts.options.ranks.clear();
    PIPELOOM_ASSIGN_OR_RETURN(auto opened,
                              Begin(std::move(parts), id, /*is_link=*/true));
    return opened;
  }

  absl::StatusOr<std::shared_ptr<Transport>> OpenHostChannel() override {
    if (!parts_.store) return Transport::OpenHostChannel();
    return OpenGlooBeside(*this, parts_.store, parts_.options.timeout);
  }

  void AdoptThread() const override {
    comm_.api().AllowQueriesDuringCapture(device());
  }

  // A first contact holds both hosts, so every rank makes its own one at a
  // time, in the one sorted order.
  absl::Status Connect(absl::Span<const Link> links) override {
    if (!std::ranges::is_sorted(links)) {
      return absl::InvalidArgumentError("the links to connect must be sorted");
    }
    return Catching([&]() -> absl::Status {
      if (is_link_) PIPELOOM_RETURN_IF_ERROR(AwaitStart());
      const c10::StreamGuard guard(stream_);
      const at::Tensor token =
          at::zeros({1}, at::dtype(at::kByte).device(device()));
      if (!std::exchange(collectives_connected_, true) && size() > 1 &&
          !is_link_) {
        PIPELOOM_RETURN_IF_ERROR(Sum({token}));
      }
      for (const Link& link : links) {
        const bool sends = link.source == rank();
        if (!sends && link.destination != rank()) continue;
        if (!connected_.insert(link).second) continue;
        const Transfer transfer =
            sends
                ? Transfer{Transfer::Direction::kSend, link.destination, token}
                : Transfer{Transfer::Direction::kRecv, link.source, token};
        PIPELOOM_RETURN_IF_ERROR(Post({transfer}).status());
      }
      return Drain(NcclCommunicator::Deadline::max());
    });
  }

  absl::StatusOr<std::unique_ptr<Pending>> Post(
      absl::Span<const Transfer> group) override {
    PIPELOOM_RETURN_IF_ERROR(CheckTransfers(*this, group));
    PIPELOOM_RETURN_IF_ERROR(Catching([&] { return Move(group); }));
    return nullptr;
  }

  absl::StatusOr<std::unique_ptr<Pending>> AllReduce(
      const at::Tensor& tensor, absl::Span<const int> ranks) override {
    PIPELOOM_RETURN_IF_ERROR(CheckAllReduce(*this, tensor, ranks));
    if (ranks.size() == 1 || tensor.numel() == 0) {
      PIPELOOM_RETURN_IF_ERROR(Health());
      return nullptr;
    }
    if (std::ssize(ranks) < size()) {
      return AllReduceByExchange(*this, tensor, ranks);
    }
    PIPELOOM_RETURN_IF_ERROR(Catching([&] {
      const c10::NoGradGuard no_grad;
      const at::Tensor real =
          tensor.is_complex() ? at::view_as_real(tensor) : tensor;
      const at::ScalarType type = SumType(real.scalar_type());
      if (type == real.scalar_type()) return Sum({real});
      const c10::StreamGuard guard(stream_);
      const at::Tensor wide = real.to(type);
      PIPELOOM_RETURN_IF_ERROR(Sum({wide}));
      real.copy_(wide);
      return absl::OkStatus();
    }));
    return nullptr;
  }

  absl::Status AllReduceTogether(
      absl::Span<const at::Tensor> tensors) override {
    for (const at::Tensor& tensor : tensors) {
      if (size() == 1 || !IsSummable(*this, tensor) ||
          SumType(tensor.scalar_type()) != tensor.scalar_type()) {
        return Transport::AllReduceTogether(tensors);
      }
    }
    return Catching([&] { return Sum(tensors); });
  }

  absl::Status Health() override {
    if (parts_.notices) {
      if (const auto notice = parts_.notices->Peek()) {
        comm_.Fail(absl::AbortedError(*notice)).IgnoreError();
      }
    }
    return Explain(comm_.Health());
  }

  void Abort(const absl::Status& reason) override {
    std::call_once(abort_once_, [&] {
      const absl::Status error =
          comm_.Fail(reason.ok() ? absl::CancelledError("aborted") : reason);
      // The store keeps only the first notice, so the culprit's stays.
      if (parts_.notices) {
        parts_.notices->Publish(
            std::string(PeerAbortError(rank(), error).message()));
      }
      if (parts_.aborted) *parts_.aborted = true;
      comm_.Abort(posted_.Hold());
    });
  }

 private:
  // NCCL may report that a peer is gone before the poll of the store says why.
  absl::Status Explain(const absl::Status& status) {
    if (!absl::IsUnavailable(status) || !parts_.notices) return status;
    const auto notice = parts_.notices->Fetch(rank());
    const bool is_a_peers =
        notice && *notice != PeerAbortError(rank(), status).message();
    return is_a_peers ? absl::AbortedError(*notice) : status;
  }

  absl::Status Move(absl::Span<const Transfer> group) {
    // Whatever can throw does so before the group is open.
    c10::SmallVector<void*, 8> pointers;
    for (const Transfer& transfer : group) {
      pointers.push_back(transfer.tensor.data_ptr());
      posted_.Add(transfer.tensor);
    }
    return Explain(comm_.Group([&](NcclComm comm) {
      NcclApi& api = comm_.api();
      for (size_t i = 0; i < group.size(); ++i) {
        const auto& [direction, peer, tensor] = group[i];
        if (tensor.numel() == 0) continue;
        PIPELOOM_RETURN_IF_ERROR(direction == Transfer::Direction::kSend
                                     ? api.Send(pointers[i], tensor.nbytes(),
                                                at::kByte, peer, comm, stream_)
                                     : api.Recv(pointers[i], tensor.nbytes(),
                                                at::kByte, peer, comm,
                                                stream_));
      }
      return absl::OkStatus();
    }));
  }

  absl::Status Sum(absl::Span<const at::Tensor> tensors) {
    c10::SmallVector<void*, 8> pointers;
    for (const at::Tensor& tensor : tensors) {
      pointers.push_back(tensor.data_ptr());
      posted_.Add(tensor);
    }
    return Explain(comm_.Group([&](NcclComm comm) {
      for (size_t i = 0; i < tensors.size(); ++i) {
        PIPELOOM_RETURN_IF_ERROR(
            comm_.api().AllReduce(pointers[i], tensors[i].numel(),
                                  tensors[i].scalar_type(), comm, stream_));
      }
      return absl::OkStatus();
    }));
  }

  absl::Status Drain(NcclCommunicator::Deadline deadline) {
    const c10::DeviceGuard guard(device());
    c10::Event end(device().type());
    end.record(stream_);
    return Explain(comm_.Await([&] { return end.query(); }, deadline));
  }

  NcclParts parts_;
  const c10::Stream stream_;
  const bool is_link_;
  NcclCommunicator comm_;
  PostedMemory posted_;
  std::set<Link> connected_;
  bool collectives_connected_ = false;
  std::once_flag abort_once_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Transport>> StartNcclTransport(
    NcclParts parts, const NcclUniqueId& id) {
  PIPELOOM_ASSIGN_OR_RETURN(
      auto transport,
      NcclTransport::Begin(std::move(parts), id, /*is_link=*/false));
  PIPELOOM_RETURN_IF_ERROR(transport->AwaitStart());
  return transport;
}

}  // namespace pipeloom::internal

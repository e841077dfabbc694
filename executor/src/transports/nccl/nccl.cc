#include "pipeloom/executor/transports/nccl.h"

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <numeric>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "executor/src/startup/devices.h"
#include "executor/src/transports/abort_notices.h"
#include "executor/src/transports/meeting.h"
#include "executor/src/transports/nccl/nccl_communicator.h"
#include "executor/src/transports/timeout.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/executor/transports/exchange.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {
namespace {

using internal::NcclCommunicator;

NcclCommunicator::Deadline After(std::chrono::milliseconds timeout) {
  return std::chrono::steady_clock::now() + internal::Bounded(timeout);
}

// The memory that was handed to NCCL and still exists. Knowing it delays no
// free; only an abort takes hold of it.
class PostedMemory {
 public:
  void Add(const at::Tensor& tensor) {
    const std::lock_guard lock(mutex_);
    if (storages_.size() >= limit_) {
      std::erase_if(storages_, [](auto& s) { return s.second.expired(); });
      limit_ = 2 * storages_.size() + 32;
    }
    const c10::Storage& storage = tensor.storage();
    storages_.try_emplace(storage.unsafeGetStorageImpl(),
                          storage.getWeakStorageImpl());
  }

  std::vector<c10::Storage> Hold() {
    const std::lock_guard lock(mutex_);
    std::vector<c10::Storage> held;
    for (const auto& [key, weak] : storages_) {
      if (auto storage = weak.lock()) held.emplace_back(std::move(storage));
    }
    return held;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<const void*, c10::weak_intrusive_ptr<c10::StorageImpl>>
      storages_;
  size_t limit_ = 0;
};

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

struct Parts {
  NcclOptions options;
  NcclApi::CommInfo info;
  c10::Stream stream;
  NcclComm comm = nullptr;
  // Set for a borrowed communicator.
  bool* aborted = nullptr;
  std::unique_ptr<internal::AbortNotices> notices;
};

class NcclTransport final : public Transport {
 public:
  explicit NcclTransport(Parts parts)
      : parts_(std::move(parts)),
        comm_(parts_.options.api, parts_.comm, parts_.stream.device(),
              parts_.aborted != nullptr) {}

  ~NcclTransport() override {
    const absl::Status closed = Catching([&] {
      const auto deadline = After(parts_.options.close_timeout);
      PIPELOOM_RETURN_IF_ERROR(Health());
      PIPELOOM_RETURN_IF_ERROR(Drain(deadline));
      return parts_.aborted ? absl::OkStatus() : comm_.Close(deadline);
    });
    if (closed.ok()) {
      comm_.api().ReleaseStream(parts_.stream);
    } else {
      // The stream may never drain, so nobody else gets it.
      Abort(closed);
    }
  }

  absl::Status Start() {
    absl::Status status = comm_.Settle(After(parts_.options.timeout));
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
  c10::Device device() const override { return parts_.stream.device(); }
  std::optional<c10::Stream> stream() const override { return parts_.stream; }
  std::vector<int> world_ranks() const override { return parts_.options.ranks; }

  absl::Status CheckOverlap() const override {
    if (parts_.options.allow_unordered_communicators) return absl::OkStatus();
    absl::Status ordered = comm_.api().CheckImplicitLaunchOrder();
    if (ordered.ok()) return ordered;
    return absl::FailedPreconditionError(absl::StrCat(
        "NCCL may hang when two communicators run at once on one device; ",
        ordered.message(), ", or accept that risk with ",
        "NcclOptions::allow_unordered_communicators"));
  }

  // A first contact holds both hosts, so every rank makes its own one at a
  // time, in the one sorted order.
  absl::Status Connect(absl::Span<const Link> links) override {
    if (!std::ranges::is_sorted(links)) {
      return absl::InvalidArgumentError("the links to connect must be sorted");
    }
    return Catching([&]() -> absl::Status {
      const c10::StreamGuard guard(parts_.stream);
      const at::Tensor token =
          at::zeros({1}, at::dtype(at::kByte).device(device()));
      if (!std::exchange(collectives_connected_, true) && size() > 1) {
        PIPELOOM_RETURN_IF_ERROR(Sum(token));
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
      if (type == real.scalar_type()) return Sum(real);
      const c10::StreamGuard guard(parts_.stream);
      const at::Tensor wide = real.to(type);
      PIPELOOM_RETURN_IF_ERROR(Sum(wide));
      real.copy_(wide);
      return absl::OkStatus();
    }));
    return nullptr;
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
        PIPELOOM_RETURN_IF_ERROR(
            direction == Transfer::Direction::kSend
                ? api.Send(pointers[i], tensor.nbytes(), at::kByte, peer, comm,
                           parts_.stream)
                : api.Recv(pointers[i], tensor.nbytes(), at::kByte, peer, comm,
                           parts_.stream));
      }
      return absl::OkStatus();
    }));
  }

  absl::Status Sum(const at::Tensor& tensor) {
    void* const data = tensor.data_ptr();
    posted_.Add(tensor);
    return Explain(comm_.Group([&](NcclComm comm) {
      return comm_.api().AllReduce(data, tensor.numel(), tensor.scalar_type(),
                                   comm, parts_.stream);
    }));
  }

  absl::Status Drain(NcclCommunicator::Deadline deadline) {
    c10::Event end(device().type());
    end.record(parts_.stream);
    return Explain(comm_.Await([&] { return end.query(); }, deadline));
  }

  Parts parts_;
  NcclCommunicator comm_;
  PostedMemory posted_;
  std::set<Link> connected_;
  bool collectives_connected_ = false;
  std::once_flag abort_once_;
};

absl::Status ChooseApi(NcclOptions& options) {
  if (!options.api) {
    PIPELOOM_ASSIGN_OR_RETURN(options.api, SystemNcclApi());
  }
  return absl::OkStatus();
}

// Fills in the API and the device, or says why they cannot be had.
absl::Status Complete(NcclOptions& options, int default_index) {
  PIPELOOM_RETURN_IF_ERROR(ChooseApi(options));
  const c10::DeviceType type = options.api->device_type();
  if (options.device && options.device->type() != type) {
    return absl::InvalidArgumentError(
        absl::StrCat("the nccl transport runs on ", c10::Device(type).str(),
                     ", not on ", options.device->str()));
  }
  PIPELOOM_ASSIGN_OR_RETURN(
      options.device,
      OpenDevice(options.device.value_or(c10::Device(type)), default_index));
  return absl::OkStatus();
}

// NCCL lets this variable override a communicator's configuration.
absl::Status CheckNonBlocking() {
  const char* value = std::getenv("NCCL_COMM_BLOCKING");
  if (value == nullptr || std::strtoll(value, nullptr, 0) != 1) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      "a blocking communicator can neither time out nor be aborted safely; "
      "unset NCCL_COMM_BLOCKING");
}

absl::Status CheckRanks(const NcclOptions& options, int rank, int size) {
  if (rank < 0 || rank >= size) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a group of %d has no rank %d", size, rank));
  }
  if (!options.ranks.empty() && std::ssize(options.ranks) != size) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%d ranks are listed for a group of %d", options.ranks.size(), size));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Transport>> Join(
    const NcclUniqueId& id, int rank, int size, const NcclOptions& options,
    std::unique_ptr<internal::AbortNotices> notices) {
  PIPELOOM_RETURN_IF_ERROR(CheckRanks(options, rank, size));
  const NcclApi::CommInfo info = {rank, size, options.device->index()};
  PIPELOOM_ASSIGN_OR_RETURN(const c10::Stream stream,
                            options.api->AcquireStream(*options.device));
  const absl::StatusOr<NcclComm> comm = options.api->CommInitRank(id, info);
  if (!comm.ok()) {
    options.api->ReleaseStream(stream);
    return comm.status();
  }
  auto transport = std::make_shared<NcclTransport>(
      Parts{options, info, stream, *comm, nullptr, std::move(notices)});
  PIPELOOM_RETURN_IF_ERROR(transport->Start());
  return transport;
}

// Rank 0 puts the id in the store, or else why it has none.
absl::StatusOr<NcclUniqueId> ShareId(c10d::Store& store, int rank,
                                     const NcclOptions& options) {
  const std::string key = "nccl id";
  if (rank == 0) {
    absl::StatusOr<NcclUniqueId> id = options.api->GetUniqueId();
    store.set(key, id.ok() ? "+" + std::string(id->data(), id->size())
                           : "-" + std::string(id.status().message()));
    return id;
  }
  store.wait({key}, internal::Bounded(options.timeout));
  const std::string value = store.get_to_str(key);
  NcclUniqueId id;
  if (value.at(0) != '+' || value.size() != 1 + id.size()) {
    return PeerAbortError(0, absl::UnavailableError(value.substr(1)));
  }
  value.copy(id.data(), id.size(), 1);
  return id;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Transport>> MakeNcclTransport(
    const World& world, NcclOptions options) {
  return Catching([&]() -> absl::StatusOr<std::shared_ptr<Transport>> {
    PIPELOOM_RETURN_IF_ERROR(Complete(options, world.local_rank));
    PIPELOOM_RETURN_IF_ERROR(CheckNonBlocking());
    if (options.ranks.empty()) {
      options.ranks.resize(std::max(world.size, 0));
      std::iota(options.ranks.begin(), options.ranks.end(), 0);
    }
    PIPELOOM_ASSIGN_OR_RETURN(
        const auto store,
        internal::Meet(world, options.ranks, options.timeout));
    const int rank = static_cast<int>(
        std::ranges::find(options.ranks, world.rank) - options.ranks.begin());
    PIPELOOM_ASSIGN_OR_RETURN(const NcclUniqueId id,
                              ShareId(*store, rank, options));
    return Join(id, rank, static_cast<int>(options.ranks.size()), options,
                internal::MakeStoreNotices(*store, rank));
  });
}

absl::StatusOr<std::shared_ptr<Transport>> MakeNcclTransport(
    const NcclUniqueId& id, int rank, int size, NcclOptions options) {
  return Catching([&]() -> absl::StatusOr<std::shared_ptr<Transport>> {
    PIPELOOM_RETURN_IF_ERROR(Complete(options, -1));
    PIPELOOM_RETURN_IF_ERROR(CheckNonBlocking());
    return Join(id, rank, size, options, nullptr);
  });
}

absl::StatusOr<NcclUniqueId> NewNcclUniqueId(const NcclOptions& options) {
  NcclOptions complete = options;
  PIPELOOM_RETURN_IF_ERROR(ChooseApi(complete));
  return complete.api->GetUniqueId();
}

absl::StatusOr<std::shared_ptr<Transport>> BorrowNcclTransport(
    NcclComm comm, bool* aborted, NcclOptions options) {
  if (comm == nullptr || aborted == nullptr) {
    return absl::InvalidArgumentError(
        "BorrowNcclTransport needs a communicator, and a flag for its abort");
  }
  *aborted = false;
  return Catching([&]() -> absl::StatusOr<std::shared_ptr<Transport>> {
    PIPELOOM_RETURN_IF_ERROR(ChooseApi(options));
    PIPELOOM_RETURN_IF_ERROR(
        NcclCommunicator(options.api, comm,
                         c10::Device(options.api->device_type()),
                         /*borrowed=*/true)
            .Settle(After(options.timeout)));
    PIPELOOM_ASSIGN_OR_RETURN(const auto info, options.api->CommGetInfo(comm));
    PIPELOOM_RETURN_IF_ERROR(CheckRanks(options, info.rank, info.size));
    PIPELOOM_RETURN_IF_ERROR(Complete(options, info.device));
    if (options.device->index() != info.device) {
      return absl::InvalidArgumentError(
          absl::StrFormat("the communicator is on device %d, not on %s",
                          info.device, options.device->str()));
    }
    PIPELOOM_ASSIGN_OR_RETURN(const c10::Stream stream,
                              options.api->AcquireStream(*options.device));
    return std::make_shared<NcclTransport>(
        Parts{options, info, stream, comm, aborted});
  });
}

}  // namespace pipeloom

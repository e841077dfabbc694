#include "pipeloom/executor/transports/nccl.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "executor/src/startup/devices.h"
#include "executor/src/transports/abort_notices.h"
#include "executor/src/transports/meeting.h"
#include "executor/src/transports/nccl/nccl_communicator.h"
#include "executor/src/transports/nccl/nccl_transport.h"
#include "executor/src/transports/timeout.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/executor/transports/exchange.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {
namespace {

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
    const c10::intrusive_ptr<c10d::Store>& store,
    const void* origin = nullptr) {
  PIPELOOM_RETURN_IF_ERROR(CheckRanks(options, rank, size));
  return internal::StartNcclTransport(
      {.options = options,
       .info = {rank, size, options.device->index(), options.max_blocks},
       .origin = origin,
       .store = store,
       .notices = store ? internal::MakeStoreNotices(*store, rank) : nullptr},
      id);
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
                store, internal::OriginOf(*world.store));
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
        internal::NcclCommunicator(options.api, comm,
                                   c10::Device(options.api->device_type()),
                                   /*borrowed=*/true)
            .Settle(internal::After(options.timeout)));
    PIPELOOM_ASSIGN_OR_RETURN(const auto info, options.api->CommGetInfo(comm));
    PIPELOOM_RETURN_IF_ERROR(CheckRanks(options, info.rank, info.size));
    PIPELOOM_RETURN_IF_ERROR(Complete(options, info.device));
    if (options.device->index() != info.device) {
      return absl::InvalidArgumentError(
          absl::StrFormat("the communicator is on device %d, not on %s",
                          info.device, options.device->str()));
    }
    return internal::StartNcclTransport({options, info, comm, aborted});
  });
}

}  // namespace pipeloom

// The NCCL transport, once its communicator exists. nccl.cc has the ways there.

#ifndef PIPELOOM_EXECUTOR_SRC_TRANSPORTS_NCCL_NCCL_TRANSPORT_H_
#define PIPELOOM_EXECUTOR_SRC_TRANSPORTS_NCCL_NCCL_TRANSPORT_H_

#include <memory>

#include "absl/status/statusor.h"
#include "executor/src/transports/abort_notices.h"
#include "pipeloom/executor/transports/nccl.h"

namespace pipeloom::internal {

struct NcclParts {
  // With the API and the device filled in.
  NcclOptions options;
  NcclApi::CommInfo info;
  // Null to start a new one.
  NcclComm comm = nullptr;
  // Set for a borrowed communicator.
  bool* aborted = nullptr;
  // These are null without a World. `origin` is the World's own store.
  const void* origin = nullptr;
  c10::intrusive_ptr<c10d::Store> store;
  std::shared_ptr<AbortNotices> notices;
};

// Takes `parts.comm`, or else starts a communicator from `id` and waits for it.
absl::StatusOr<std::shared_ptr<Transport>> StartNcclTransport(
    NcclParts parts, const NcclUniqueId& id = {});

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_TRANSPORTS_NCCL_NCCL_TRANSPORT_H_

// The calls of NCCL and CUDA that the NCCL transport makes, without their
// types. Tests put a double behind it, and a vendor whose library has NCCL's
// rules can put that.

#ifndef PIPELOOM_EXECUTOR_TRANSPORTS_NCCL_API_H_
#define PIPELOOM_EXECUTOR_TRANSPORTS_NCCL_API_H_

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/core/Stream.h>

#include <array>
#include <cstddef>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace pipeloom {

// An ncclUniqueId: plain bytes, to pass round by any means.
using NcclUniqueId = std::array<char, 128>;
// An ncclComm_t.
using NcclComm = void*;

// A method named after a function of NCCL has that function's rules, and turns
// its error into a Status. None throws.
class NcclApi {
 public:
  // ncclSuccess or ncclInProgress. After kInProgress, nothing may use the
  // communicator or its stream until CommGetAsyncError() has given kDone.
  enum class Progress { kDone, kInProgress };

  struct CommInfo {
    int rank = 0;
    int size = 0;
    c10::DeviceIndex device = 0;
    // For a new communicator: ncclConfig_t::maxCTAs, or 0 for NCCL's default.
    int max_blocks = 0;
  };

  virtual ~NcclApi() = default;

  virtual c10::DeviceType device_type() const = 0;
  // OK if a device runs the operations of all its communicators in the order in
  // which the host issued them. Otherwise says how to make it so.
  virtual absl::Status CheckImplicitLaunchOrder() const = 0;

  // Lets the calling thread query events while another captures a graph.
  virtual void AllowQueriesDuringCapture(c10::Device /*device*/) const {}

  // A stream of the highest priority that is nobody else's until it is
  // released, and that never synchronises with the default stream.
  virtual absl::StatusOr<c10::Stream> AcquireStream(c10::Device device) = 0;
  virtual void ReleaseStream(c10::Stream stream) = 0;

  virtual absl::StatusOr<NcclUniqueId> GetUniqueId() = 0;
  // Starts a non-blocking communicator, which is then in progress.
  virtual absl::StatusOr<NcclComm> CommInitRank(const NcclUniqueId& id,
                                                const CommInfo& info) = 0;
  // ncclCommUserRank, ncclCommCount and ncclCommCuDevice.
  virtual absl::StatusOr<CommInfo> CommGetInfo(NcclComm comm) = 0;
  virtual absl::StatusOr<Progress> CommGetAsyncError(NcclComm comm) = 0;
  // Leaves the communicator in progress.
  virtual absl::Status CommFinalize(NcclComm comm) = 0;
  virtual absl::Status CommDestroy(NcclComm comm) = 0;
  virtual absl::Status CommAbort(NcclComm comm) = 0;

  // The three between these two are called only inside a group. Their types are
  // kByte, kChar, kInt, kLong, kHalf, kBFloat16, kFloat and kDouble.
  virtual absl::Status GroupStart() = 0;
  virtual absl::Status Send(const void* data, size_t count,
                            c10::ScalarType type, int peer, NcclComm comm,
                            c10::Stream stream) = 0;
  virtual absl::Status Recv(void* data, size_t count, c10::ScalarType type,
                            int peer, NcclComm comm, c10::Stream stream) = 0;
  // A sum, in place.
  virtual absl::Status AllReduce(void* data, size_t count, c10::ScalarType type,
                                 NcclComm comm, c10::Stream stream) = 0;
  virtual absl::StatusOr<Progress> GroupEnd() = 0;
};

// NVIDIA's libraries. Returns Unavailable, with the reason, if pipeloom was
// built without them or they find no GPU.
absl::StatusOr<std::shared_ptr<NcclApi>> SystemNcclApi();

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_TRANSPORTS_NCCL_API_H_

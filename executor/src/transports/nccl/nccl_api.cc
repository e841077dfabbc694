// The one file that sees NCCL's and CUDA's headers.

#include "pipeloom/executor/transports/nccl_api.h"

#ifdef PIPELOOM_HAVE_NCCL

#include <c10/core/DeviceGuard.h>
#include <nccl.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "executor/src/torch_versions.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {
namespace {

static_assert(sizeof(ncclUniqueId) == sizeof(NcclUniqueId));
static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 17, 0),
              "a communicator's limit on blocks needs NCCL 2.17");

absl::Status Check(cudaError_t error, const char* call) {
  if (error == cudaSuccess) return absl::OkStatus();
  // Or libtorch's next check of a launch would take this error for its own.
  cudaGetLastError();
  return absl::UnavailableError(
      absl::StrCat(call, " failed: ", cudaGetErrorString(error)));
}

absl::Status Check(ncclResult_t result, const char* call) {
  if (result == ncclSuccess || result == ncclInProgress) {
    return absl::OkStatus();
  }
  const char* detail = ncclGetLastError(nullptr);
  const bool has_detail = detail != nullptr && *detail != '\0';
  return {result == ncclInvalidArgument || result == ncclInvalidUsage
              ? absl::StatusCode::kInvalidArgument
              : absl::StatusCode::kUnavailable,
          absl::StrCat(call, " failed: ", ncclGetErrorString(result),
                       has_detail ? "; NCCL's last warning: " : "",
                       has_detail ? detail : "")};
}

absl::StatusOr<NcclApi::Progress> ToProgress(ncclResult_t result,
                                             const char* call) {
  PIPELOOM_RETURN_IF_ERROR(Check(result, call));
  return result == ncclInProgress ? NcclApi::Progress::kInProgress
                                  : NcclApi::Progress::kDone;
}

absl::StatusOr<ncclDataType_t> ToNccl(c10::ScalarType type) {
  switch (type) {
    case c10::kByte:
      return ncclUint8;
    case c10::kChar:
      return ncclInt8;
    case c10::kInt:
      return ncclInt32;
    case c10::kLong:
      return ncclInt64;
    case c10::kHalf:
      return ncclFloat16;
    case c10::kBFloat16:
      return ncclBfloat16;
    case c10::kFloat:
      return ncclFloat32;
    case c10::kDouble:
      return ncclFloat64;
    default:
      return absl::InvalidArgumentError(
          absl::StrCat("NCCL has no type for ", c10::toString(type)));
  }
}

ncclComm_t ToNccl(NcclComm comm) { return static_cast<ncclComm_t>(comm); }

// libtorch's id for a stream that it did not create is the handle itself, which
// AcquireStream() checks. So no CUDA build of libtorch is needed to compile.
cudaStream_t ToCuda(c10::Stream stream) {
  return reinterpret_cast<cudaStream_t>(stream.id());
}

class SystemApi final : public NcclApi {
 public:
  c10::DeviceType device_type() const override { return c10::kCUDA; }

  absl::Status CheckImplicitLaunchOrder() const override {
    int version = 0;
    PIPELOOM_RETURN_IF_ERROR(Check(ncclGetVersion(&version), "ncclGetVersion"));
    if (version < NCCL_VERSION(2, 26, 0)) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "use NCCL 2.26 or later, not 2.%d, with NCCL_LAUNCH_ORDER_IMPLICIT=1",
          version / 100 % 100));
    }
    const char* value = std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
    if (value != nullptr && std::strtoll(value, nullptr, 0) != 0) {
      return absl::OkStatus();
    }
    return absl::FailedPreconditionError(
        "set NCCL_LAUNCH_ORDER_IMPLICIT=1 before the job starts");
  }

  void AllowQueriesDuringCapture(c10::Device device) const override {
    IgnoringErrors([&] {
      const c10::DeviceGuard guard(device);
      cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
      Check(cudaThreadExchangeStreamCaptureMode(&mode), "").IgnoreError();
    });
  }

  absl::StatusOr<c10::Stream> AcquireStream(c10::Device device) override {
    const std::lock_guard lock(mutex_);
    const auto spare = std::ranges::find(spare_, device, &c10::Stream::device);
    if (spare != spare_.end()) {
      const c10::Stream stream = *spare;
      spare_.erase(spare);
      return stream;
    }
    return Catching([&]() -> absl::StatusOr<c10::Stream> {
      const c10::DeviceGuard guard(device);
      PIPELOOM_RETURN_IF_ERROR(
          Check(cudaSetDevice(device.index()), "cudaSetDevice"));
      int least = 0;
      int greatest = 0;
      PIPELOOM_RETURN_IF_ERROR(
          Check(cudaDeviceGetStreamPriorityRange(&least, &greatest),
                "cudaDeviceGetStreamPriorityRange"));
      cudaStream_t handle = nullptr;
      PIPELOOM_RETURN_IF_ERROR(
          Check(cudaStreamCreateWithPriority(&handle, cudaStreamNonBlocking,
                                             greatest),
                "cudaStreamCreateWithPriority"));
      const c10::Stream stream(c10::Stream::UNSAFE, device,
                               reinterpret_cast<c10::StreamId>(handle));
      // A libtorch that cannot be asked is old, and its numbering is known.
      if (internal::NativeHandle(stream).value_or(handle) == handle)
        return stream;
      cudaStreamDestroy(handle);
      return absl::UnimplementedError(
          "this libtorch numbers external CUDA streams in an unknown way; use "
          "the c10d transport");
    });
  }

  // Never destroyed: libtorch's allocator may still hold memory under it.
  void ReleaseStream(c10::Stream stream) override {
    const std::lock_guard lock(mutex_);
    spare_.push_back(stream);
  }

  absl::StatusOr<NcclUniqueId> GetUniqueId() override {
    ncclUniqueId id;
    PIPELOOM_RETURN_IF_ERROR(Check(ncclGetUniqueId(&id), "ncclGetUniqueId"));
    NcclUniqueId bytes;
    std::memcpy(bytes.data(), &id, sizeof(id));
    return bytes;
  }

  absl::StatusOr<NcclComm> CommInitRank(const NcclUniqueId& bytes,
                                        const CommInfo& info) override {
    return Catching([&]() -> absl::StatusOr<NcclComm> {
      const c10::DeviceGuard guard(c10::Device(c10::kCUDA, info.device));
      PIPELOOM_RETURN_IF_ERROR(
          Check(cudaSetDevice(info.device), "cudaSetDevice"));
      ncclUniqueId id;
      std::memcpy(&id, bytes.data(), sizeof(id));
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      if (info.max_blocks > 0) config.maxCTAs = info.max_blocks;
      ncclComm_t comm = nullptr;
      PIPELOOM_RETURN_IF_ERROR(Check(
          ncclCommInitRankConfig(&comm, info.size, id, info.rank, &config),
          "ncclCommInitRankConfig"));
      return comm;
    });
  }

  absl::StatusOr<CommInfo> CommGetInfo(NcclComm comm) override {
    CommInfo info;
    int device = 0;
    PIPELOOM_RETURN_IF_ERROR(
        Check(ncclCommUserRank(ToNccl(comm), &info.rank), "ncclCommUserRank"));
    PIPELOOM_RETURN_IF_ERROR(
        Check(ncclCommCount(ToNccl(comm), &info.size), "ncclCommCount"));
    PIPELOOM_RETURN_IF_ERROR(
        Check(ncclCommCuDevice(ToNccl(comm), &device), "ncclCommCuDevice"));
    info.device = static_cast<c10::DeviceIndex>(device);
    return info;
  }

  absl::StatusOr<Progress> CommGetAsyncError(NcclComm comm) override {
    ncclResult_t state = ncclSuccess;
    PIPELOOM_RETURN_IF_ERROR(Check(ncclCommGetAsyncError(ToNccl(comm), &state),
                                   "ncclCommGetAsyncError"));
    return ToProgress(state, "an NCCL operation");
  }

  absl::Status CommFinalize(NcclComm comm) override {
    return Check(ncclCommFinalize(ToNccl(comm)), "ncclCommFinalize");
  }
  absl::Status CommDestroy(NcclComm comm) override {
    return Check(ncclCommDestroy(ToNccl(comm)), "ncclCommDestroy");
  }
  absl::Status CommAbort(NcclComm comm) override {
    return Check(ncclCommAbort(ToNccl(comm)), "ncclCommAbort");
  }

  absl::Status GroupStart() override {
    return Check(ncclGroupStart(), "ncclGroupStart");
  }
  absl::Status Send(const void* data, size_t count, c10::ScalarType type,
                    int peer, NcclComm comm, c10::Stream stream) override {
    PIPELOOM_ASSIGN_OR_RETURN(const ncclDataType_t nccl_type, ToNccl(type));
    return Check(
        ncclSend(data, count, nccl_type, peer, ToNccl(comm), ToCuda(stream)),
        "ncclSend");
  }
  absl::Status Recv(void* data, size_t count, c10::ScalarType type, int peer,
                    NcclComm comm, c10::Stream stream) override {
    PIPELOOM_ASSIGN_OR_RETURN(const ncclDataType_t nccl_type, ToNccl(type));
    return Check(
        ncclRecv(data, count, nccl_type, peer, ToNccl(comm), ToCuda(stream)),
        "ncclRecv");
  }
  absl::Status AllReduce(void* data, size_t count, c10::ScalarType type,
                         NcclComm comm, c10::Stream stream) override {
    PIPELOOM_ASSIGN_OR_RETURN(const ncclDataType_t nccl_type, ToNccl(type));
    return Check(ncclAllReduce(data, data, count, nccl_type, ncclSum,
                               ToNccl(comm), ToCuda(stream)),
                 "ncclAllReduce");
  }
  absl::StatusOr<Progress> GroupEnd() override {
    return ToProgress(ncclGroupEnd(), "ncclGroupEnd");
  }

 private:
  std::mutex mutex_;
  std::vector<c10::Stream> spare_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<NcclApi>> SystemNcclApi() {
  int devices = 0;
  const absl::Status found =
      Check(cudaGetDeviceCount(&devices), "cudaGetDeviceCount");
  if (!found.ok()) {
    return absl::UnavailableError(
        absl::StrCat("NCCL finds no GPU: ", found.message()));
  }
  static const auto* const api =
      new std::shared_ptr<NcclApi>(std::make_shared<SystemApi>());
  return *api;
}

}  // namespace pipeloom

#else  // PIPELOOM_HAVE_NCCL

namespace pipeloom {

absl::StatusOr<std::shared_ptr<NcclApi>> SystemNcclApi() {
  return absl::UnavailableError(
      "pipeloom was built without NCCL; install NCCL and the CUDA runtime with "
      "their headers, and configure again (Nccl_ROOT says where to look)");
}

}  // namespace pipeloom

#endif  // PIPELOOM_HAVE_NCCL

// A strict stand-in for NCCL on the simulated streams.

#ifndef PIPELOOM_SIM_SRC_NCCL_NCCL_DOUBLE_H_
#define PIPELOOM_SIM_SRC_NCCL_NCCL_DOUBLE_H_

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "pipeloom/executor/transports/nccl_api.h"
#include "sim/src/nccl/nccl_state.h"

namespace pipeloom::sim::internal {

// It holds its machine's devices, so they outlive every transport on them.
class NcclDouble final : public NcclApi {
 public:
  // Throws if there are not enough free devices.
  explicit NcclDouble(const MachineOptions& options);
  ~NcclDouble() override;

  Shared& shared() const { return *shared_; }
  const std::vector<int>& devices() const { return devices_; }

  // These take the runtime's mutex, and a device's index.
  void FailCall(int device, const std::string& function, int skip);
  // Its communicators' kernels never end. `error` may be OK.
  void Stall(int device, const absl::Status& error);

  c10::DeviceType device_type() const override;
  absl::Status CheckImplicitLaunchOrder() const override;
  void AllowQueriesDuringCapture(c10::Device /*device*/) const override {
    RelaxCaptureMode();
  }
  absl::StatusOr<c10::Stream> AcquireStream(c10::Device device) override;
  void ReleaseStream(c10::Stream /*stream*/) override {}
  absl::StatusOr<NcclUniqueId> GetUniqueId() override;
  absl::StatusOr<NcclComm> CommInitRank(const NcclUniqueId& id,
                                        const CommInfo& info) override;
  absl::StatusOr<CommInfo> CommGetInfo(NcclComm comm) override;
  absl::StatusOr<Progress> CommGetAsyncError(NcclComm comm) override;
  absl::Status CommFinalize(NcclComm comm) override;
  absl::Status CommDestroy(NcclComm comm) override;
  absl::Status CommAbort(NcclComm comm) override;
  absl::Status GroupStart() override;
  absl::Status Send(const void* data, size_t count, c10::ScalarType type,
                    int peer, NcclComm comm, c10::Stream stream) override;
  absl::Status Recv(void* data, size_t count, c10::ScalarType type, int peer,
                    NcclComm comm, c10::Stream stream) override;
  absl::Status AllReduce(void* data, size_t count, c10::ScalarType type,
                         NcclComm comm, c10::Stream stream) override;
  absl::StatusOr<Progress> GroupEnd() override;

 private:
  class Entry;

  absl::Status Injected(int device, const char* function);
  absl::Status Enqueue(const char* function, Call call, const void* data,
                       c10::Stream stream);
  absl::Status CheckCall(Call& call, const void* data, c10::Stream stream);
  absl::StatusOr<Progress> StartGroup(Lock& lock, std::vector<Call> group);
  // Whether the call in progress is over, which it then makes so.
  bool Finish(Comm& comm);
  void Close(Comm& comm);

  std::shared_ptr<Shared> shared_;
  std::vector<int> devices_;
  std::deque<Clique> cliques_;
  std::deque<Comm> comms_;
  // By device and function: how many calls succeed before one fails.
  std::map<std::pair<int, std::string>, int> failures_;
};

}  // namespace pipeloom::sim::internal

#endif  // PIPELOOM_SIM_SRC_NCCL_NCCL_DOUBLE_H_

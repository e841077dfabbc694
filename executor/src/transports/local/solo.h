// The transport of a pipeline that has one rank and was given none.

#ifndef PIPELOOM_EXECUTOR_SRC_TRANSPORTS_LOCAL_SOLO_H_
#define PIPELOOM_EXECUTOR_SRC_TRANSPORTS_LOCAL_SOLO_H_

#include <c10/core/impl/VirtualGuardImpl.h>

#include <memory>
#include <optional>
#include <string>

#include "pipeloom/executor/transport.h"

namespace pipeloom::internal {

// A group of one, on any device.
class SoloTransport : public Transport {
 public:
  explicit SoloTransport(c10::Device device) : device_(device) {
    if (!device.is_cpu())
      stream_ = c10::impl::VirtualGuardImpl(device.type()).getNewStream(device);
  }

  std::string name() const override { return "solo"; }
  int rank() const override { return 0; }
  int size() const override { return 1; }
  c10::Device device() const override { return device_; }
  std::optional<c10::Stream> stream() const override { return stream_; }
  absl::StatusOr<std::unique_ptr<Pending>> Post(
      absl::Span<const Transfer>) override {
    return absl::FailedPreconditionError("a group of one has no peer");
  }
  absl::StatusOr<std::unique_ptr<Pending>> AllReduce(
      const at::Tensor&, absl::Span<const int>) override {
    return nullptr;
  }
  absl::Status Health() override { return absl::OkStatus(); }
  void Abort(const absl::Status&) override {}

 private:
  c10::Device device_;
  std::optional<c10::Stream> stream_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_TRANSPORTS_LOCAL_SOLO_H_

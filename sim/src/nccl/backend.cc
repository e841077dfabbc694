#include "sim/src/nccl/backend.h"

#include <c10/core/Event.h>

#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "sim/src/device/device.h"

namespace pipeloom::sim::internal {
namespace {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class StreamWork final : public c10d::Work {
 public:
  explicit StreamWork(c10::Stream stream) : device_(stream.device()) {
    end_.record(stream);
  }

  bool isCompleted() override { return end_.query(); }
  void synchronize() override { end_.block(CurrentStream(device_)); }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    synchronize();
    return true;
  }

 private:
  c10::Device device_;
  c10::Event end_{kSim};
};

class Backend final : public c10d::Backend {
 public:
  explicit Backend(std::shared_ptr<Transport> wire)
      : c10d::Backend(wire->rank(), wire->size()), wire_(std::move(wire)) {}

  // NOLINTNEXTLINE(readability-const-return-type): as c10d declares it.
  const std::string getBackendName() const override { return "sim"; }

  WorkPtr send(std::vector<at::Tensor>& tensors, int peer,
               int /*tag*/) override {
    return Add({Transfer::Direction::kSend, peer, Only(tensors)});
  }
  WorkPtr recv(std::vector<at::Tensor>& tensors, int peer,
               int /*tag*/) override {
    return Add({Transfer::Direction::kRecv, peer, Only(tensors)});
  }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override {
    TORCH_CHECK(!group_, "coalescing has started already");
    group_.emplace();
  }
  WorkPtr endCoalescing() override {
    TORCH_CHECK(group_, "coalescing has not started");
    return Post(*std::exchange(group_, std::nullopt));
  }

  WorkPtr allreduce(std::vector<at::Tensor>& tensors,
                    const c10d::AllreduceOptions& options) override {
    TORCH_CHECK(options.reduceOp == c10d::ReduceOp::SUM && !group_,
                "the sim backend only sums, and not while coalescing");
    std::vector<int> everyone(getSize());
    std::iota(everyone.begin(), everyone.end(), 0);
    FollowCaller();
    Only(tensors).record_stream(*wire_->stream());
    return Finish(wire_->AllReduce(tensors[0], everyone).status());
  }

  c10d::ErrorType getError() override {
    return wire_->Health().ok() ? c10d::ErrorType::SUCCESS
                                : c10d::ErrorType::COMM_ERROR;
  }
  void abort() override {
    wire_->Abort(absl::AbortedError("the backend was aborted"));
  }

 private:
  static const at::Tensor& Only(const std::vector<at::Tensor>& tensors) {
    TORCH_CHECK(tensors.size() == 1, "the sim backend takes one tensor a call");
    return tensors[0];
  }

  WorkPtr Add(Transfer transfer) {
    if (!group_) return Post({std::move(transfer)});
    group_->push_back(std::move(transfer));
    return nullptr;
  }

  WorkPtr Post(const std::vector<Transfer>& group) {
    FollowCaller();
    for (const Transfer& transfer : group) {
      transfer.tensor.record_stream(*wire_->stream());
    }
    return Finish(wire_->Post(group).status());
  }

  void FollowCaller() {
    c10::Event ready(kSim);
    ready.record(CurrentStream(wire_->device()));
    ready.block(*wire_->stream());
  }

  WorkPtr Finish(const absl::Status& status) {
    TORCH_CHECK(status.ok(), std::string(status.message()));
    return c10::make_intrusive<StreamWork>(*wire_->stream());
  }

  const std::shared_ptr<Transport> wire_;
  std::optional<std::vector<Transfer>> group_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> MakeBackend(std::shared_ptr<Transport> wire) {
  return c10::make_intrusive<Backend>(std::move(wire));
}

}  // namespace pipeloom::sim::internal

#include "sim/src/nccl/backend.h"

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <mutex>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "pipeloom/executor/transports/c10d.h"
#include "sim/src/device/device.h"

namespace pipeloom::sim::internal {
namespace {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using TensorList = std::vector<at::Tensor>;

class StreamWork final : public c10d::Work {
 public:
  explicit StreamWork(c10::Stream stream) : device_(stream.device()) {
    end_.record(stream);
  }
  // For a collective, with `stream` current.
  StreamWork(c10::Stream stream, const TensorList& results)
      : StreamWork(stream) {
    future_ = c10::make_intrusive<c10::ivalue::Future>(
        c10::ListType::ofTensors(), std::vector{device_});
    future_->markCompleted(results);
  }

  bool isCompleted() override { return end_.query(); }
  void synchronize() override { end_.block(CurrentStream(device_)); }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    synchronize();
    return true;
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    TORCH_CHECK(future_, "only a collective has a future");
    return future_;
  }

 private:
  c10::Device device_;
  c10::Event end_{kSim};
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

class Backend final : public c10d::Backend, public C10dBackendRules {
 public:
  Backend(std::shared_ptr<Transport> wire, std::chrono::milliseconds timeout)
      : c10d::Backend(wire->rank(), wire->size()),
        wire_(std::move(wire)),
        options_(c10::make_intrusive<Options>("sim", timeout)) {}

  // NOLINTNEXTLINE(readability-const-return-type): as c10d declares it.
  const std::string getBackendName() const override { return "sim"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override {
    options_->timeout = timeout;
  }

  absl::Status CheckOverlap() const override { return wire()->CheckOverlap(); }
  void AdoptThread() const override { wire()->AdoptThread(); }

  WorkPtr send(TensorList& tensors, int peer, int /*tag*/) override {
    return Add({Transfer::Direction::kSend, peer, Only(tensors)});
  }
  WorkPtr recv(TensorList& tensors, int peer, int /*tag*/) override {
    return Add({Transfer::Direction::kRecv, peer, Only(tensors)});
  }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override {
    TORCH_CHECK(!group_, "coalescing has started already");
    group_.emplace();
  }
  WorkPtr endCoalescing() override {
    TORCH_CHECK(group_, "coalescing has not started");
    const std::vector<Transfer> group = *std::exchange(group_, std::nullopt);
    const TensorList sums = std::exchange(sums_, {});
    if (sums.empty()) return Post(group);
    TORCH_CHECK(group.empty(), "a group mixes all-reduces with transfers");
    return Collective({}, sums,
                      [&] { Check(wire()->AllReduceTogether(sums)); });
  }

  WorkPtr allreduce(TensorList& tensors,
                    const c10d::AllreduceOptions& options) override {
    if (group_ && options.reduceOp == c10d::ReduceOp::SUM) {
      sums_.push_back(Only(tensors));
      return nullptr;
    }
    return Collective({}, tensors,
                      [&] { Reduce(Only(tensors), options.reduceOp); });
  }
  WorkPtr broadcast(TensorList& tensors,
                    const c10d::BroadcastOptions& options) override {
    return Collective({}, tensors, [&] {
      Scatter(TensorList(getSize(), Only(tensors)), tensors[0],
              options.rootRank);
    });
  }
  WorkPtr scatter(TensorList& outputs, std::vector<TensorList>& inputs,
                  const c10d::ScatterOptions& options) override {
    const TensorList parts = inputs.empty() ? TensorList() : inputs[0];
    return Collective(parts, outputs,
                      [&] { Scatter(parts, Only(outputs), options.rootRank); });
  }
  WorkPtr allgather(std::vector<TensorList>& outputs, TensorList& inputs,
                    const c10d::AllgatherOptions& /*options*/) override {
    return Collective(inputs, outputs.at(0),
                      [&] { Gather(Only(inputs), outputs[0]); });
  }
  WorkPtr allgather_into_tensor_coalesced(
      TensorList& outputs, TensorList& inputs,
      const c10d::AllgatherOptions& /*options*/) override {
    return Collective(inputs, outputs, [&] {
      for (size_t i = 0; i < inputs.size(); ++i) {
        Gather(inputs[i].flatten(), Shares(outputs.at(i)));
      }
    });
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    TensorList outputs = {output}, inputs = {input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }
  WorkPtr reduce_scatter_tensor_coalesced(
      TensorList& outputs, TensorList& inputs,
      const c10d::ReduceScatterOptions& options) override {
    return Collective(inputs, outputs, [&] {
      for (size_t i = 0; i < inputs.size(); ++i) {
        const at::Tensor all = inputs[i].clone(at::MemoryFormat::Contiguous);
        Reduce(all, options.reduceOp);
        outputs.at(i).copy_(Shares(all)[getRank()].view_as(outputs[i]));
      }
    });
  }
  WorkPtr _reduce_scatter_base(
      at::Tensor& output, at::Tensor& input,
      const c10d::ReduceScatterOptions& options) override {
    TensorList outputs = {output}, inputs = {input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }
  WorkPtr barrier(const c10d::BarrierOptions& /*options*/) override {
    TensorList token = {at::zeros({1}, wire()->device())};
    WorkPtr work = allreduce(token, {});
    wire()->stream()->synchronize();
    return work;
  }

  c10d::ErrorType getError() override {
    return wire()->Health().ok() ? c10d::ErrorType::SUCCESS
                                 : c10d::ErrorType::COMM_ERROR;
  }
  void abort() override {
    wire()->Abort(absl::AbortedError("the backend was aborted"));
  }
  // PyTorch's caches keep a group for ever, which must not keep its devices.
  void shutdown() override {
    std::shared_ptr<Transport> last;
    const std::lock_guard lock(mutex_);
    last.swap(wire_);
  }

 private:
  std::shared_ptr<Transport> wire() const {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK(wire_, "the sim backend has been shut down");
    return wire_;
  }

  static const at::Tensor& Only(const TensorList& tensors) {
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
      transfer.tensor.record_stream(*wire()->stream());
    }
    Check(wire()->Post(group).status());
    return c10::make_intrusive<StreamWork>(*wire()->stream());
  }

  // Runs `body`, which calls the four functions below, on the wire's stream.
  template <typename Body>
  WorkPtr Collective(const TensorList& inputs, const TensorList& outputs,
                     const Body& body) {
    TORCH_CHECK(!group_, "the sim backend coalesces only transfers and sums");
    FollowCaller();
    const c10::Stream stream = *wire()->stream();
    for (const at::Tensor& input : inputs) input.record_stream(stream);
    for (const at::Tensor& output : outputs) output.record_stream(stream);
    const c10::StreamGuard guard(stream);
    // As NCCL's writes are, these are hidden from autograd.
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    body();
    return c10::make_intrusive<StreamWork>(stream, outputs);
  }

  void Reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) {
    if (op == c10d::ReduceOp::MAX || op == c10d::ReduceOp::MIN) {
      const at::Tensor all = tensor.new_empty({getSize(), tensor.numel()});
      Gather(tensor.flatten(), Shares(all));
      tensor.copy_((op == c10d::ReduceOp::MAX ? all.amax(0) : all.amin(0))
                       .view_as(tensor));
      return;
    }
    TORCH_CHECK(op == c10d::ReduceOp::SUM || op == c10d::ReduceOp::AVG,
                "the sim backend reduces only with SUM, AVG, MAX and MIN");
    std::vector<int> everyone(getSize());
    std::iota(everyone.begin(), everyone.end(), 0);
    Check(wire()->AllReduce(tensor, everyone).status());
    if (op == c10d::ReduceOp::AVG) tensor.div_(getSize());
  }

  void Gather(const at::Tensor& input, const TensorList& outputs) {
    std::vector<Transfer> group;
    for (int peer = 0; peer < getSize(); ++peer) {
      if (peer == getRank()) continue;
      group.push_back({Transfer::Direction::kSend, peer, input.contiguous()});
      group.push_back({Transfer::Direction::kRecv, peer, outputs.at(peer)});
    }
    Exchange(std::move(group));
    outputs.at(getRank()).copy_(input);
  }

  void Scatter(const TensorList& inputs, const at::Tensor& output,
               int64_t root) {
    if (root != getRank()) {
      return Exchange(
          {{Transfer::Direction::kRecv, static_cast<int>(root), output}});
    }
    std::vector<Transfer> group;
    for (int peer = 0; peer < getSize(); ++peer) {
      if (peer == root) continue;
      group.push_back(
          {Transfer::Direction::kSend, peer, inputs.at(peer).contiguous()});
    }
    Exchange(std::move(group));
    output.copy_(inputs.at(root));
  }

  void Exchange(std::vector<Transfer> group) {
    std::erase_if(group, [](auto& each) { return each.tensor.numel() == 0; });
    if (!group.empty()) Check(wire()->Post(group).status());
  }

  // Each rank's flat part of `whole`.
  TensorList Shares(const at::Tensor& whole) const {
    return whole.view({getSize(), whole.numel() / getSize()}).unbind();
  }

  void FollowCaller() {
    c10::Event ready(kSim);
    ready.record(CurrentStream(wire()->device()));
    ready.block(*wire()->stream());
  }

  static void Check(const absl::Status& status) {
    TORCH_CHECK(status.ok(), std::string(status.message()));
  }

  mutable std::mutex mutex_;
  std::shared_ptr<Transport> wire_;
  const c10::intrusive_ptr<Options> options_;
  std::optional<std::vector<Transfer>> group_;
  TensorList sums_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> MakeBackend(
    std::shared_ptr<Transport> wire, std::chrono::milliseconds timeout) {
  return c10::make_intrusive<Backend>(std::move(wire), timeout);
}

}  // namespace pipeloom::sim::internal

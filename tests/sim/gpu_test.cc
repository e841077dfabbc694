// What ./dev gpu-check runs: the equivalence tests on CUDA streams with one
// GPU, and on NCCL with more. Without $PIPELOOM_GPU_CHECK the simulated
// accelerator plays the GPUs, which keeps these tests working.

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <vector>

#include "absl/strings/str_cat.h"
#include "executor/src/startup/devices.h"
#include "pipeloom/executor/transports/exchange.h"
#include "pipeloom/executor/transports/nccl.h"
#include "pipeloom/schedules/registry.h"
#include "pipeloom/sim/machine.h"
#include "tests/support/status.h"
#include "tests/torch_support/scenario.h"

namespace pipeloom::test {
namespace {

// Joins ranks that share one device, which NCCL refuses to. A send leaves a
// copy and an event, and the receiver's stream waits for that event.
class CopyTransport : public Transport {
 public:
  struct Message {
    at::Tensor copy;
    c10::Event ready;
  };
  struct Shared {
    std::mutex mutex;
    std::condition_variable changed;
    std::map<Link, std::deque<Message>> queues;
    absl::Status error;
  };

  CopyTransport(std::shared_ptr<Shared> shared, int rank, int size,
                c10::Device device)
      : shared_(std::move(shared)),
        rank_(rank),
        size_(size),
        stream_(
            c10::impl::VirtualGuardImpl(device.type()).getNewStream(device)) {}

  std::string name() const override { return "copy"; }
  int rank() const override { return rank_; }
  int size() const override { return size_; }
  c10::Device device() const override { return stream_.device(); }
  std::optional<c10::Stream> stream() const override { return stream_; }

  absl::StatusOr<std::unique_ptr<Pending>> Post(
      absl::Span<const Transfer> group) override {
    const c10::StreamGuard guard(stream_);
    const c10::NoGradGuard no_grad;
    std::unique_lock lock(shared_->mutex);
    for (const auto& [direction, peer, tensor] : group) {
      if (direction != Transfer::Direction::kSend) continue;
      Message message = {tensor.clone(), c10::Event(device().type())};
      message.ready.record(stream_);
      shared_->queues[{rank_, peer}].push_back(std::move(message));
    }
    shared_->changed.notify_all();
    for (const auto& [direction, peer, tensor] : group) {
      if (direction != Transfer::Direction::kRecv) continue;
      std::deque<Message>& queue = shared_->queues[{peer, rank_}];
      shared_->changed.wait(
          lock, [&] { return !queue.empty() || !shared_->error.ok(); });
      if (queue.empty()) return shared_->error;
      queue.front().ready.block(stream_);
      queue.front().copy.record_stream(stream_);
      tensor.copy_(queue.front().copy);
      queue.pop_front();
    }
    return nullptr;
  }

  absl::StatusOr<std::unique_ptr<Pending>> AllReduce(
      const at::Tensor& tensor, absl::Span<const int> ranks) override {
    return AllReduceByExchange(*this, tensor, ranks);
  }
  absl::Status Health() override {
    const std::lock_guard lock(shared_->mutex);
    return shared_->error;
  }
  void Abort(const absl::Status& reason) override {
    const std::lock_guard lock(shared_->mutex);
    shared_->error.Update(reason);
    shared_->changed.notify_all();
  }

 private:
  std::shared_ptr<Shared> shared_;
  int rank_;
  int size_;
  c10::Stream stream_;
};

class GpuTest : public testing::Test {
 protected:
  GpuTest() {
    if (std::getenv("PIPELOOM_GPU_CHECK") != nullptr) {
      devices_ = Must(CountDevices(c10::kCUDA));
      Must(OpenDevice(c10::Device(c10::kCUDA, 0)));
    } else {
      machine_.emplace(sim::MachineOptions{.devices = devices_});
      type_ = c10::kPrivateUse1;
    }
  }
  void TearDown() override {
    if (!machine_) return;
    EXPECT_OK(machine_->Check());
  }

  Cluster OneDevice() const {
    return {[device = c10::Device(type_, 0)](const std::vector<int>& ranks) {
      const auto shared = std::make_shared<CopyTransport::Shared>();
      const int size = static_cast<int>(ranks.size());
      Transports ends(size);
      for (int rank = 0; rank < size; ++rank) {
        ends[rank] =
            std::make_shared<CopyTransport>(shared, rank, size, device);
      }
      return ends;
    }};
  }

  Cluster Nccl() const {
    return {[this](const std::vector<int>& ranks) {
      const auto store = c10::make_intrusive<c10d::HashStore>();
      Transports ends(ranks.size());
      OnThreads(static_cast<int>(ranks.size()), [&](int index) {
        ends[index] = Must(MakeNcclTransport(
            World{store, ranks[index], devices_, ranks[index]},
            {.ranks = ranks, .api = machine_ ? machine_->nccl() : nullptr}));
      });
      if (std::ranges::count(ends, nullptr) > 0)
        throw std::runtime_error("NCCL did not start");
      return ends;
    }};
  }

  // On GPUs every schedule; in the rehearsal, two.
  void TrainEverySchedule(int ranks, const Cluster& cluster) const {
    for (const Generator* generator : Registry::Global().List()) {
      if (machine_ && generator->name != "zb-v" && generator->name != "1f1b")
        continue;
      Scenario scenario = DefaultScenario(
          absl::StrCat(generator->name, ":p=", ranks, ",m=", 2 * ranks + 1));
      scenario.options.first_step_timeout = scenario.options.timeout =
          std::chrono::minutes(2);
      for (Op& op : scenario.ops)
        op.options.return_outputs = generator->forward_only;
      EXPECT_TRUE(MatchesUnpipelined(scenario, cluster));
    }
  }

  // Tied weights, the norm, the shared loss, and shapes that change.
  static Scenario WithCollectives(int replicas) {
    Scenario scenario = DefaultScenario("zb-h1:p=2,m=4");
    scenario.build = [](StageBuilder& builder) {
      builder.stage.forward = [w = builder.Weight(),
                               t = builder.Tied("t")](const at::Tensor& x) {
        return x.mm(w).tanh().mm(t);
      };
    };
    scenario.replicas = replicas;
    scenario.options.share_loss = true;
    scenario.options.shapes = Shapes::kDynamic;
    scenario.ops = {ThreeSteps(8, replicas)[0], ThreeSteps(11, replicas)[1]};
    for (Op& op : scenario.ops) op.options.max_grad_norm = 0.1;
    return scenario;
  }

  std::optional<sim::Machine> machine_;
  c10::DeviceType type_ = c10::kCUDA;
  int devices_ = 4;
};

TEST_F(GpuTest, StreamsOfOneDevice) {
  for (int ranks : {1, 2, 4}) TrainEverySchedule(ranks, OneDevice());
  EXPECT_TRUE(MatchesUnpipelined(WithCollectives(2), OneDevice()));
}

TEST_F(GpuTest, NcclWithAsManyRanksAsThereAreDevices) {
  for (int ranks = 1; ranks <= std::min(devices_, 4); ++ranks)
    TrainEverySchedule(ranks, Nccl());
}

TEST_F(GpuTest, NcclCollectives) {
  if (devices_ < 2) GTEST_SKIP() << "needs two GPUs";
  EXPECT_TRUE(
      MatchesUnpipelined(WithCollectives(devices_ >= 4 ? 2 : 1), Nccl()));
}

TEST_F(GpuTest, NcclAbortEndsAReceiveThatHasNoSend) {
  if (devices_ < 2) GTEST_SKIP() << "needs two GPUs";
  Scenario scenario = DefaultScenario("1f1b:p=2,m=4");
  scenario.options.loss = [](const Tensors& outputs, const Tensors& targets,
                             const StageContext& context) {
    if (context.step == 1) throw std::runtime_error("a fault in the loss");
    return MeanSquaredError(outputs[0], targets[0]);
  };
  const std::vector<absl::Status> statuses =
      RunPipelined(scenario, Nccl()).statuses;
  EXPECT_FALSE(statuses[0].ok());
  EXPECT_THAT(statuses[1], FailsWith("a fault in the loss"));
}

}  // namespace
}  // namespace pipeloom::test

// Usage: bench_worker DEVICE
//
// One rank of pipeloom's runner. harness.py describes what it reads and writes.

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <ctime>
#include <filesystem>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "benchmarks/models.h"
#include "examples/train_gpt/meters.h"
#include "executor/src/startup/devices.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/executor/executor.h"
#include "pipeloom/executor/memory_meter.h"
#include "pipeloom/executor/tape.h"
#include "pipeloom/executor/transport_registry.h"
#include "pipeloom/ir/layers_io.h"
#include "pipeloom/schedules/generate.h"

namespace pipeloom::bench {
namespace {

template <typename T>
T Must(absl::StatusOr<T> result) {
  TORCH_CHECK(result.ok(), result.status().message());
  return *std::move(result);
}

struct Work {
  Tensors weights;
  std::function<void()> step;
  // Optional. Runs before each step, and is not timed.
  std::function<void()> prepare;
  int64_t forward_bytes = 0;
  int64_t input_bytes = 0;
};

class Worker {
 public:
  explicit Worker(const std::string& device)
      : world_(Must(WorldFromEnvironment())),
        device_(Must(OpenDevice(c10::Device(device), world_.local_rank))),
        guard_(device_) {}

  std::string Answer(const std::vector<std::string>& fields) {
    if (fields.at(0) == "clear") {
      cases_.clear();
      return "{}";
    }
    TORCH_CHECK(fields.size() == 6 && fields[0] == "run", "unknown command");
    Work& work = cases_[{fields.begin() + 2, fields.end()}];
    if (!work.step) {
      const Model model(fields[2], device_);
      const std::string& schedule = fields[3];
      const int microbatches = std::stoi(fields[4]);
      if (schedule == "B" || schedule == "I+W") {
        work = Backward(model, /*split=*/schedule != "B");
      } else if (schedule == "alone") {
        work = Alone(model, microbatches);
      } else {
        work = Pipeline(model, schedule, microbatches, fields[5]);
      }
    }
    return Measure(work, std::stoi(fields[1]));
  }

 private:
  Work Pipeline(const Model& model, const std::string& name, int microbatches,
                const std::string& layers) {
    const Schedule schedule = Must(LoadSchedule(
        std::filesystem::path(name).has_extension()
            ? name
            : absl::StrFormat("%s:p=%d,m=%d%s", name, world_.size, microbatches,
                              name == "1f1b" ? "" : ",v=2")));
    const LayerSplit split = layers == "even"
                                 ? model.SplitEvenly(schedule.num_stages())
                                 : Must(ReadLayerSplit(layers));
    Work work;
    std::vector<Stage> stages;
    for (const int index : StagesOfRank(schedule.placement, world_.rank)) {
      const Stage& stage =
          stages.emplace_back(model.MakeStage(index, split.stages.at(index)));
      work.weights.insert(work.weights.end(), stage.parameters.begin(),
                          stage.parameters.end());
    }
    const std::shared_ptr<Executor> executor = Must(Executor::Create(
        schedule, std::move(stages),
        {.loss = model.loss(),
         .transport =
             Must(MakeTransport({.device = device_, .world = world_}))}));
    work.step = [executor, batch = model.MakeBatch(microbatches)] {
      Must(executor->Step(batch));
    };
    return work;
  }

  // This rank's even share of the layers, on plain autograd.
  Work Alone(const Model& model, int microbatches) const {
    const Stage stage = model.MakeStage(
        world_.rank, model.SplitEvenly(world_.size).stages[world_.rank]);
    const bool first = world_.rank == 0;
    const bool last = world_.rank == world_.size - 1;
    const Batch batch = model.MakeBatch(1);
    const auto forward = [=, loss = model.loss()](const at::Tensor& x) {
      const Tensors outputs = stage.forward({x}, {});
      return last ? loss(outputs, batch.targets, {}) : outputs[0];
    };
    return {.weights = stage.parameters, .step = [=] {
              const at::Tensor& x = batch.inputs[0];
              for (int i = 0; i < microbatches; ++i) {
                forward(x.detach().requires_grad_(!first))
                    .backward(last ? at::Tensor() : batch.targets[0]);
              }
            }};
  }

  static Work Backward(const Model& model, bool split) {
    const Stage stage = model.MakeStage(0, {.begin = 0, .end = 1});
    const Batch batch = model.MakeBatch(1);
    const auto tape = std::make_shared<Tape>();
    Work work = {.weights = stage.parameters};
    work.prepare = [=] {
      *tape = Tape();
      tape->SetOutputs(
          stage.forward({tape->Watch(batch.inputs[0].clone())}, {}));
    };
    work.step = [=] {
      if (split) {
        tape->BackwardInput(batch.targets);
        tape->BackwardWeight();
      } else {
        tape->Backward(batch.targets);
      }
    };
    const pipeloom::MemoryMeter meter;
    work.prepare();
    work.forward_bytes = meter.bytes();
    tape->BackwardInput({batch.targets[0].clone()});
    work.input_bytes = meter.bytes();
    *tape = Tape();
    return work;
  }

  double HostTime() const {
    timespec now{};
    clock_gettime(device_.is_cpu() ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC,
                  &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
  }

  std::string Measure(const Work& work, int steps) const {
    c10::DeviceAllocator* allocator =
        device_.is_cpu() ? nullptr : c10::getDeviceAllocator(device_.type());
    if (allocator) allocator->resetPeakStats(device_.index());
    double host = 0;
    double seconds = -gpt::SynchronizedTime(device_);
    for (int step = 0; step < steps; ++step) {
      for (const at::Tensor& weight : work.weights)
        weight.mutable_grad().reset();
      if (work.prepare) {
        seconds += gpt::SynchronizedTime(device_);
        work.prepare();
        seconds -= gpt::SynchronizedTime(device_);
      }
      host -= HostTime();
      work.step();
      host += HostTime();
    }
    seconds += gpt::SynchronizedTime(device_);
    const int64_t device_bytes =
        allocator
            ? allocator->getDeviceStats(device_.index()).allocated_bytes[0].peak
            : 0;
    double gradients = 0;
    for (const at::Tensor& weight : work.weights) {
      if (weight.grad().defined())
        gradients += weight.grad().square().sum().item<double>();
    }
    return nlohmann::json{{"seconds", seconds / std::max(steps, 1)},
                          {"host_seconds", host / std::max(steps, 1)},
                          {"device_bytes", device_bytes},
                          {"forward_bytes", work.forward_bytes},
                          {"input_bytes", work.input_bytes},
                          {"gradients", gradients}}
        .dump();
  }

  World world_;
  c10::Device device_;
  c10::DeviceGuard guard_;
  std::map<std::vector<std::string>, Work> cases_;
};

}  // namespace
}  // namespace pipeloom::bench

int main(int argc, char** argv) {
  const absl::Status status = pipeloom::Catching([&] {
    TORCH_CHECK(argc == 2, "usage: bench_worker DEVICE");
    at::set_num_threads(1);
    pipeloom::bench::Worker worker(argv[1]);
    for (std::string line; std::getline(std::cin, line);) {
      std::cout << worker.Answer(absl::StrSplit(line, '\t')) << "\n"
                << std::flush;
    }
    return absl::OkStatus();
  });
  if (!status.ok()) std::cerr << "bench_worker: " << status.message() << "\n";
  return status.ok() ? 0 : 1;
}

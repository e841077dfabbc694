// A small job for the tests of hooks: each rank is a thread.

#ifndef PIPELOOM_TESTS_TORCH_SUPPORT_SMALL_JOB_H_
#define PIPELOOM_TESTS_TORCH_SUPPORT_SMALL_JOB_H_

#include <ATen/ATen.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "pipeloom/executor/executor.h"
#include "pipeloom/schedules/generate.h"
#include "tests/support/status.h"

namespace pipeloom::test {

// A path for a folder, which is removed with this.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() { std::filesystem::remove_all(path); }

  const std::string path = [] {
    static std::atomic<int> count = 0;
    return absl::StrCat(testing::TempDir(), "pipeloom_", getpid(), "_",
                        count++);
  }();
};

// One rank of a model whose stages each multiply by a weight.
struct SmallRank {
  using Edit = std::function<at::Tensor(at::Tensor, const StageContext&)>;

  // `edit` sees each stage's output, and may replace it.
  SmallRank(const std::string& name, ExecutorOptions options,
            const Edit& edit = nullptr) {
    const Schedule schedule = Must(LoadSchedule(name));
    const c10::Device device = options.transport->device();
    std::vector<Stage> stages;
    for (int index :
         StagesOfRank(schedule.placement, options.transport->rank())) {
      const at::Tensor weight = at::ones({4}).to(device).requires_grad_();
      weights[index] = {weight};
      stages.push_back({index,
                        [=](const at::Tensor& x, const StageContext& context) {
                          return edit ? edit(x * weight, context) : x * weight;
                        },
                        {weight}});
    }
    options.loss = [](const at::Tensor& y, const at::Tensor& target) {
      return (y * target).sum();
    };
    const at::Tensor rows = at::ones({schedule.num_microbatches, 4}).to(device);
    batch = {{rows}, {rows}};
    created = Executor::Create(schedule, stages, options);
  }

  // Throws if it could not be made.
  Executor& executor() {
    if (!created.ok()) throw std::runtime_error(created.status().ToString());
    return **created;
  }
  // Stops at the first error.
  absl::Status Steps(int count) {
    absl::Status status;
    for (int i = 0; i < count && status.ok(); ++i) {
      status = executor().Step(batch).status();
    }
    return status;
  }

  std::map<int, Tensors> weights;
  Batch batch;
  absl::StatusOr<std::unique_ptr<Executor>> created;
};

}  // namespace pipeloom::test

#endif  // PIPELOOM_TESTS_TORCH_SUPPORT_SMALL_JOB_H_

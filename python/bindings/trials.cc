#include "trials.h"

#include <ATen/record_function.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "calls.h"
#include "executor/src/loss/widening.h"
#include "executor/src/rows/stage_trial.h"
#include "executor/src/run/replay.h"
#include "executor/src/updates/update_guard.h"
#include "pipeloom/executor/catch.h"

namespace pipeloom::python {
namespace {

class PythonUnderstudy final : public internal::Understudy {
 public:
  explicit PythonUnderstudy(py::object object)
      : object_(Share(std::move(object))) {}

  void Prepare(int microbatch) override {
    InPython([&] { object_->attr("prepare")(microbatch); });
  }

  bool IsRepeatable(bool has_collectives) override {
    return InPython([&] {
      return object_->attr("is_repeatable")(has_collectives).cast<bool>();
    });
  }

  std::optional<Result> Run(const Tensors& inputs, const StageContext& context,
                            bool is_second) override {
    return InPython([&]() -> std::optional<Result> {
      const py::object result =
          object_->attr("run")(ToList(inputs), context.microbatch, is_second);
      if (result.is_none()) return std::nullopt;
      const auto parts = result.cast<py::tuple>();
      return Result{ToTensors(parts[0]),
                    parts[1].cast<decltype(Result::numbers)>(),
                    parts[2].cast<bool>(), parts[3].cast<std::string>()};
    });
  }

 private:
  const SharedObject object_;
};

void TryModel(py::object understudy, std::vector<decltype(Batch::side)> parts,
              int64_t rows, py::object locate) {
  PythonUnderstudy model(std::move(understudy));
  std::vector<Batch> batches;
  batches.reserve(parts.size());
  for (auto& side : parts) batches.push_back({.side = std::move(side)});
  Get(Catching([&] {
    return internal::TryModel(model, std::move(batches), rows,
                              Locator(std::move(locate)));
  }));
}

}  // namespace

std::shared_ptr<internal::Understudy> MakeUnderstudy(py::object object) {
  return std::make_shared<PythonUnderstudy>(std::move(object));
}

void BindTrials(py::module_& module) {
  module.attr("MOST_COPIED") = internal::kMostCopied;
  module.def("try_model", &TryModel);
  module.def("is_widened", &internal::Widening::IsOn);
  module.def("before_update", [](const Tensors& gradients) {
    return Get(WithoutGil([&] {
      return Catching(
          [&] { return internal::UpdateGuard::BeforeUpdate(gradients); });
    }));
  });
  module.def("trust_update", &internal::UpdateGuard::Trust,
             py::call_guard<py::gil_scoped_release>());
  module.def("unseen", [](const py::function& work) {
    const at::RecordFunctionGuard unseen(false);
    return work();
  });
}

}  // namespace pipeloom::python

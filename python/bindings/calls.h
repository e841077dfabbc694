// Calls from Python into the executor, and from there back into Python.

#ifndef PIPELOOM_PYTHON_BINDINGS_CALLS_H_
#define PIPELOOM_PYTHON_BINDINGS_CALLS_H_

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "common.h"
#include "interrupt.h"
#include "pipeloom/executor/executor.h"

namespace pipeloom::python {

// What a callback raised, on its way through the executor to the caller.
inline thread_local std::optional<py::error_already_set> raised;

template <typename Result>
auto Get(Result&& result) {
  if (raised) {
    std::exchange(raised, std::nullopt)->restore();
    // The executor may go on after a trial of the loss.
    if (result.ok()) throw py::error_already_set();
  }
  return Unwrap(std::forward<Result>(result), "_executor_error");
}

// Runs `body` without the GIL. If `interruptible`, Ctrl-C calls `abort`.
template <typename Abort, typename Body>
auto Block(bool interruptible, const Abort& abort, const Body& body) {
  auto result = WithoutGil([&] {
    std::optional<InterruptScope> scope;
    if (interruptible) {
      scope.emplace(
          [&] { abort(absl::CancelledError("interrupted by SIGINT")); });
    }
    return body();
  });
  if (!raised && PyErr_Occurred() == nullptr && PyErr_CheckSignals() != 0)
    throw py::error_already_set();
  return Get(std::move(result));
}

template <typename Body>
auto Block(bool interruptible, Executor& executor, const Body& body) {
  return Block(
      interruptible, [&](const absl::Status& why) { executor.Abort(why); },
      body);
}

template <typename T>
std::shared_ptr<T> DestroyedWithoutGil(std::shared_ptr<T> object) {
  T* const pointer = object.get();
  return {pointer, [object = std::move(object)](T*) mutable {
            std::optional<py::gil_scoped_release> released;
            if (PyGILState_Check() != 0) released.emplace();
            object.reset();
          }};
}

// Runs `body`, which calls Python. What that raises is kept in `raised`, and
// thrown on as plain text.
template <typename Body>
auto InPython(const Body& body) {
  const py::gil_scoped_acquire gil;
  try {
    return body();
  } catch (const py::error_already_set& error) {
    if (!raised) raised = error;
    std::string text = py::str(error.type().attr("__name__"));
    const std::string message = py::str(error.value());
    if (!message.empty()) text += ": " + message;
    throw std::runtime_error(text);
  }
}

// The same for a callback that may run on one of autograd's threads, from which
// only the text gets to the caller.
template <typename Body>
auto InPythonAnywhere(const Body& body) {
  const py::gil_scoped_acquire gil;
  try {
    return body();
  } catch (const py::error_already_set& error) {
    throw std::runtime_error(py::str(error.value()));
  }
}

inline at::Tensor ToTensor(py::handle object) {
  return object.is_none() ? at::Tensor() : object.cast<at::Tensor>();
}

inline Tensors ToTensors(py::handle list) {
  Tensors tensors;
  for (const py::handle item : list) tensors.push_back(ToTensor(item));
  return tensors;
}

inline py::list ToList(absl::Span<const at::Tensor> tensors) {
  py::list list(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) list[i] = py::cast(tensors[i]);
  return list;
}

inline std::chrono::milliseconds Milliseconds(double seconds) {
  return std::chrono::ceil<std::chrono::milliseconds>(
      std::chrono::duration<double>(seconds));
}

inline std::function<void()> Procedure(py::object function) {
  if (function.is_none()) return nullptr;
  return [function = Share(std::move(function))] {
    InPython([&] { (*function)(); });
  };
}

inline std::function<std::string()> Locator(py::object function) {
  return [locate = Share(std::move(function))] {
    return InPythonAnywhere([&] { return (*locate)().cast<std::string>(); });
  };
}

inline Stage MakeStage(const py::dict& fields) {
  Stage stage = {
      .index = fields["index"].cast<int>(),
      .parameters = ToTensors(fields["parameters"]),
      .tied = fields["tied"].cast<std::map<std::string, at::Tensor>>(),
      .routes = fields["routes"].cast<std::map<int, std::vector<int>>>(),
      .recompute = fields["recompute"].cast<bool>(),
      .unshard = Procedure(fields["unshard"]),
      .reshard = Procedure(fields["reshard"]),
      .buffers = ToTensors(fields["buffers"])};
  stage.forward = [forward = Share(fields["forward"])](
                      const Tensors& inputs, const StageContext& context) {
    return InPython([&] {
      const py::tuple result = (*forward)(
          ToList(inputs),
          std::vector(context.input_labels.begin(), context.input_labels.end()),
          context.microbatch, context.recomputing);
      *context.output_labels = result[1].cast<std::vector<std::string>>();
      return ToTensors(result[0]);
    });
  };
  if (const auto start = Procedure(fields["reduce_grad"])) {
    stage.reduce_grad = [start, join = Procedure(fields["join"])] {
      start();
      return join;
    };
  }
  return stage;
}

}  // namespace pipeloom::python

#endif  // PIPELOOM_PYTHON_BINDINGS_CALLS_H_

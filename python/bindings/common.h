// What both extension modules need: errors, text, and Python objects that C++
// threads hold.

#ifndef PIPELOOM_PYTHON_BINDINGS_COMMON_H_
#define PIPELOOM_PYTHON_BINDINGS_COMMON_H_

#include <pybind11/pybind11.h>

#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace pipeloom::python {

namespace py = pybind11;

// Messages may quote bytes of a file that are not UTF-8.
inline py::str Text(const std::string& text) {
  PyObject* result = PyUnicode_DecodeUTF8(
      text.data(), static_cast<Py_ssize_t>(text.size()), "replace");
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::str>(result);
}

// Raises the exception that `factory`, in pipeloom.errors, makes of `status`.
// One that is pending on this thread becomes its cause.
[[noreturn]] inline void Raise(const absl::Status& status,
                               const char* factory) {
  py::object cause = py::none();
  if (PyErr_Occurred() != nullptr) {
    const py::error_already_set pending;
    cause = pending.value();
    if (pending.trace())
      PyException_SetTraceback(cause.ptr(), pending.trace().ptr());
  }
  const py::object error =
      py::module_::import("pipeloom.errors")
          .attr(factory)(absl::StatusCodeToString(status.code()),
                         Text(std::string(status.message())));
  if (!cause.is_none()) error.attr("__cause__") = cause;
  py::set_error(py::type::handle_of(error), error);
  throw py::error_already_set();
}

inline void Unwrap(const absl::Status& status, const char* factory) {
  if (!status.ok()) Raise(status, factory);
}

template <typename T>
T Unwrap(absl::StatusOr<T> result, const char* factory) {
  Unwrap(result.status(), factory);
  return *std::move(result);
}

template <typename Body>
auto WithoutGil(const Body& body) {
  const py::gil_scoped_release released;
  return body();
}

// May be copied and dropped on any thread, with or without the GIL.
using SharedObject = std::shared_ptr<const py::object>;

inline SharedObject Share(py::object object) {
  return {new py::object(std::move(object)), [](const py::object* held) {
            // The registry of generators outlives the interpreter.
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

}  // namespace pipeloom::python

#endif  // PIPELOOM_PYTHON_BINDINGS_COMMON_H_

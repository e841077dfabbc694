// The costs of pipeloom._core, and what makes them.

#ifndef PIPELOOM_PYTHON_BINDINGS_COSTS_H_
#define PIPELOOM_PYTHON_BINDINGS_COSTS_H_

#include <utility>

#include "common.h"

namespace pipeloom::python {

// Raises ScheduleError.
template <typename Result>
auto Get(Result&& result) {
  return Unwrap(std::forward<Result>(result), "_schedule_error");
}

void BindCosts(py::module_& module);

}  // namespace pipeloom::python

#endif  // PIPELOOM_PYTHON_BINDINGS_COSTS_H_

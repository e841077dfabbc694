// Lets the executor try a stage of Python's, through pipeloom.executor.trial.

#ifndef PIPELOOM_PYTHON_BINDINGS_TRIALS_H_
#define PIPELOOM_PYTHON_BINDINGS_TRIALS_H_

#include <pybind11/pybind11.h>

#include <memory>

#include "pipeloom/executor/stage.h"

namespace pipeloom::python {

std::shared_ptr<internal::Understudy> MakeUnderstudy(pybind11::object object);
void BindTrials(pybind11::module_& module);

}  // namespace pipeloom::python

#endif  // PIPELOOM_PYTHON_BINDINGS_TRIALS_H_

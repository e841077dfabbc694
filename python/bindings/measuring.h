// The profiler, the memory meter and the choice of a pipeline.

#ifndef PIPELOOM_PYTHON_BINDINGS_MEASURING_H_
#define PIPELOOM_PYTHON_BINDINGS_MEASURING_H_

#include <pybind11/pybind11.h>

namespace pipeloom::python {

void BindMeasuring(pybind11::module_& module);

}  // namespace pipeloom::python

#endif  // PIPELOOM_PYTHON_BINDINGS_MEASURING_H_

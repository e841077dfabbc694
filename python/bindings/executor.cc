// pipeloom._executor: the executor, on Python's tensors and process groups.

#include <pybind11/pybind11.h>

PYBIND11_MODULE(_executor, module) { module.doc() = "pipeloom's executor"; }

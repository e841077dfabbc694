// pipeloom._core: everything that needs no libtorch.

#include <pybind11/pybind11.h>

namespace py = pybind11;

PYBIND11_MODULE(_core, module) {
  module.attr("VERSION") = PIPELOOM_VERSION;
#ifdef PIPELOOM_TORCH_VERSION
  module.attr("TORCH_VERSION") = PIPELOOM_TORCH_VERSION;
#else
  module.attr("TORCH_VERSION") = py::none();
#endif
}

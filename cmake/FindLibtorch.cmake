# Finds libtorch's headers and libraries, and defines Libtorch::Libtorch.
#
# Set Libtorch_ROOT to an unpacked libtorch or to PyTorch's package folder.
# PyTorch's own TorchConfig.cmake is avoided: for a CUDA build it demands nvcc,
# and pipeloom has no device code.

find_path(Libtorch_INCLUDE_DIR ATen/ATen.h)
find_library(Libtorch_C10_LIBRARY c10)
find_library(Libtorch_CPU_LIBRARY torch_cpu)
find_library(Libtorch_LIBRARY torch)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  Libtorch
  REQUIRED_VARS Libtorch_LIBRARY Libtorch_CPU_LIBRARY Libtorch_C10_LIBRARY Libtorch_INCLUDE_DIR
  REASON_FAILURE_MESSAGE
    "Set Libtorch_ROOT, or build the command alone with -DPIPELOOM_EXECUTOR=OFF.")

if(Libtorch_FOUND AND NOT TARGET Libtorch::Libtorch)
  add_library(Libtorch::Libtorch INTERFACE IMPORTED)
  target_include_directories(
    Libtorch::Libtorch INTERFACE ${Libtorch_INCLUDE_DIR}
                                 ${Libtorch_INCLUDE_DIR}/torch/csrc/api/include)
  # No symbol is taken from libtorch.so, but it loads the CUDA kernels.
  target_link_libraries(
    Libtorch::Libtorch
    INTERFACE "-Wl,--push-state,--no-as-needed,${Libtorch_LIBRARY},--pop-state"
              ${Libtorch_CPU_LIBRARY} ${Libtorch_C10_LIBRARY})
endif()

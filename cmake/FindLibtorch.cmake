# Finds libtorch's headers and libraries, and defines Libtorch::Libtorch and
# Libtorch_VERSION.
#
# Set Libtorch_ROOT to an unpacked libtorch or to PyTorch's package folder.
# Failing that, CMAKE_PREFIX_PATH is searched, and then Libtorch_HINTS.
# PyTorch's own TorchConfig.cmake is avoided: for a CUDA build it demands nvcc,
# and pipeloom has no device code.

# TORCH_INSTALL_PREFIX is set where the project has called find_package(Torch).
find_path(Libtorch_INCLUDE_DIR ATen/ATen.h HINTS ${TORCH_INSTALL_PREFIX} ${Libtorch_HINTS}
          PATH_SUFFIXES include)
if(Libtorch_INCLUDE_DIR)
  # The libraries beside these headers come first, so that two copies are never mixed.
  get_filename_component(Libtorch_PREFIX ${Libtorch_INCLUDE_DIR} DIRECTORY)
  set(Libtorch_SEARCH HINTS ${Libtorch_PREFIX}/lib NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH)
  find_library(Libtorch_C10_LIBRARY c10 ${Libtorch_SEARCH})
  find_library(Libtorch_CPU_LIBRARY torch_cpu ${Libtorch_SEARCH})
  find_library(Libtorch_LIBRARY torch ${Libtorch_SEARCH})

  foreach(header torch/headeronly/version.h torch/csrc/api/include/torch/version.h)
    if(NOT Libtorch_VERSION AND EXISTS ${Libtorch_INCLUDE_DIR}/${header})
      file(STRINGS ${Libtorch_INCLUDE_DIR}/${header} Libtorch_VERSION
           REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
      list(TRANSFORM Libtorch_VERSION REPLACE "[^0-9]" "")
      list(JOIN Libtorch_VERSION . Libtorch_VERSION)
    endif()
  endforeach()
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  Libtorch
  REQUIRED_VARS Libtorch_LIBRARY Libtorch_CPU_LIBRARY Libtorch_C10_LIBRARY Libtorch_INCLUDE_DIR
  VERSION_VAR Libtorch_VERSION
  REASON_FAILURE_MESSAGE
    "Install PyTorch or set Libtorch_ROOT. -DPIPELOOM_EXECUTOR=OFF builds pipeloom without it.")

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

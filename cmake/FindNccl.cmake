# Finds NCCL and the CUDA runtime, without needing nvcc. Sets Nccl_FOUND,
# Nccl_INCLUDE_DIRS and Nccl_LIBRARIES.
#
# A process must hold one copy of each, so those that PyTorch's wheel installs
# beside itself come before the system's. Nccl_ROOT comes before both.

file(GLOB Nccl_WHEELS "${Libtorch_INCLUDE_DIR}/../../nvidia/nccl"
     "${Libtorch_INCLUDE_DIR}/../../nvidia/cu[0-9][0-9]"
     "${Libtorch_INCLUDE_DIR}/../../nvidia/cuda_runtime")
set(Nccl_SEARCH HINTS ${Nccl_WHEELS} ENV CUDA_HOME PATHS /usr/local/cuda)
set(Nccl_TARGET targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include targets/sbsa-linux/include)

find_path(Nccl_INCLUDE_DIR nccl.h ${Nccl_SEARCH} PATH_SUFFIXES include)
find_path(Nccl_CUDART_INCLUDE_DIR cuda_runtime.h ${Nccl_SEARCH} PATH_SUFFIXES include ${Nccl_TARGET})
# Wheels have no unversioned library names.
find_library(Nccl_LIBRARY NAMES nccl libnccl.so.2 NAMES_PER_DIR ${Nccl_SEARCH} PATH_SUFFIXES lib lib64)
find_library(Nccl_CUDART_LIBRARY NAMES cudart libcudart.so.13 libcudart.so.12 NAMES_PER_DIR
             ${Nccl_SEARCH} PATH_SUFFIXES lib lib64)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  Nccl REQUIRED_VARS Nccl_LIBRARY Nccl_INCLUDE_DIR Nccl_CUDART_LIBRARY Nccl_CUDART_INCLUDE_DIR
  REASON_FAILURE_MESSAGE
    "Set Nccl_ROOT, or do without the NCCL transport: -DCMAKE_DISABLE_FIND_PACKAGE_Nccl=ON.")

if(Nccl_FOUND)
  set(Nccl_INCLUDE_DIRS ${Nccl_INCLUDE_DIR} ${Nccl_CUDART_INCLUDE_DIR})
  set(Nccl_LIBRARIES ${Nccl_LIBRARY} ${Nccl_CUDART_LIBRARY})
endif()

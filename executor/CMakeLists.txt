pipeloom_add_library(
  executor
  PUBLIC pipeloom::ir pipeloom::lowering Libtorch::Libtorch Threads::Threads
  PRIVATE pipeloom::flight pipeloom::support ${CMAKE_DL_LIBS}
  COLD top agreement observers startup transports)
target_precompile_headers(
  pipeloom_executor PRIVATE <ATen/ATen.h> <torch/csrc/autograd/engine.h>
  <absl/status/statusor.h> <absl/strings/str_format.h> <absl/strings/str_cat.h>)
target_include_directories(pipeloom_executor BEFORE PRIVATE src/transports/gloo/gloo_declarations)

execute_process(
  COMMAND ${CMAKE_COMMAND} -DINCLUDE=${Libtorch_INCLUDE_DIR}
          -DOUTPUT=${PROJECT_BINARY_DIR}/generated/saved_variables.inc -P
          ${PROJECT_SOURCE_DIR}/cmake/ListSavedVariables.cmake COMMAND_ERROR_IS_FATAL ANY)
target_include_directories(pipeloom_executor SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/generated)

# -DCMAKE_DISABLE_FIND_PACKAGE_Nccl=ON builds without NCCL even where it is installed.
# A wheel goes to other machines, so its PyTorch decides and not what this one has.
if(NOT SKBUILD)
  find_package(Nccl)
elseif(EXISTS ${Libtorch_PREFIX}/lib/libtorch_cuda.so AND NOT CMAKE_DISABLE_FIND_PACKAGE_Nccl)
  find_package(Nccl REQUIRED)
endif()
if(Nccl_FOUND)
  target_link_libraries(pipeloom_executor PRIVATE ${Nccl_LIBRARIES})
  set(nccl_options ${Nccl_INCLUDE_DIRS} ${CMAKE_CURRENT_SOURCE_DIR}/src/transports/nccl/cuda_declarations)
  # Naming one of the compiler's own folders would upset their order.
  list(REMOVE_ITEM nccl_options ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})
  list(TRANSFORM nccl_options PREPEND -isystem)
  set_source_files_properties(
    src/transports/nccl/nccl_api.cc
    PROPERTIES COMPILE_DEFINITIONS PIPELOOM_HAVE_NCCL COMPILE_OPTIONS "${nccl_options}"
               SKIP_PRECOMPILE_HEADERS ON)
endif()

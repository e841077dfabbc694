pipeloom_add_library(
  executor
  PUBLIC pipeloom::ir pipeloom::lowering Libtorch::Libtorch Threads::Threads
  PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
target_precompile_headers(
  pipeloom_executor PRIVATE <ATen/ATen.h> <torch/csrc/autograd/engine.h>
  <absl/status/statusor.h> <absl/strings/str_format.h> <absl/strings/str_cat.h>)
set_source_files_properties(
  transports/gloo.cc PROPERTIES INCLUDE_DIRECTORIES
                                ${CMAKE_CURRENT_SOURCE_DIR}/transports/gloo_declarations)

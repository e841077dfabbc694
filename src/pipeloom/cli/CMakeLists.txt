file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(pipeloom ${sources})
target_compile_definitions(pipeloom PRIVATE PIPELOOM_VERSION="${PROJECT_VERSION}")
target_link_libraries(pipeloom PRIVATE pipeloom::schedules pipeloom::viz CLI11::CLI11)
# Argument parsing is slow to optimise and takes no time to run.
target_compile_options(pipeloom PRIVATE -O0)
target_precompile_headers(pipeloom PRIVATE <CLI/CLI.hpp> <absl/status/statusor.h>)

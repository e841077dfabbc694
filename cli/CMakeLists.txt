file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(pipeloom ${sources})
pipeloom_join_sources(pipeloom)
target_include_directories(pipeloom PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(pipeloom PRIVATE pipeloom::flight pipeloom::schedules pipeloom::support
                                       pipeloom::viz CLI11::CLI11 nlohmann_json::nlohmann_json)
# Argument parsing is slow to optimise and takes no time to run.
target_compile_options(pipeloom PRIVATE -O0)

# The libraries must be compiled with -fsanitize=fuzzer-no-link too; see ./run.
add_executable(fuzzer fuzzer.cc)
target_include_directories(fuzzer PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(fuzzer PRIVATE pipeloom::schedules)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)

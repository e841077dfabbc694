# All that "./dev bench" needs.
add_custom_target(pipeloom_benchmarks)
add_dependencies(pipeloom_benchmarks pipeloom)

# pipeloom_add_benchmark(NAME dep...) makes build/bin/bench_NAME from NAME.cc.
function(pipeloom_add_benchmark name)
  add_executable(bench_${name} ${name}.cc)
  target_include_directories(bench_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(bench_${name} PRIVATE ${ARGN})
  add_dependencies(pipeloom_benchmarks bench_${name})
endfunction()

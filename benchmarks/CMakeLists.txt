# All that "./dev bench" needs.
add_custom_target(pipeloom_benchmarks)
add_dependencies(pipeloom_benchmarks pipeloom)

# pipeloom_add_benchmark(NAME dep...) makes build/bin/bench_NAME from NAME.cc.
function(pipeloom_add_benchmark name)
  add_executable(bench_${name} ${name}.cc)
  target_include_directories(bench_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(bench_${name} PRIVATE nlohmann_json::nlohmann_json ${ARGN})
  add_dependencies(pipeloom_benchmarks bench_${name})
endfunction()

pipeloom_add_benchmark(planning pipeloom::schedules pipeloom::lowering)
if(TARGET pipeloom_sim)
  pipeloom_add_benchmark(streams pipeloom::schedules pipeloom::sim)
  # It times a simulated clock, so optimising it only slows the build.
  target_compile_options(bench_streams PRIVATE -O0)
endif()
if(TARGET gpt_model)
  pipeloom_add_benchmark(worker)
  target_sources(bench_worker PRIVATE models.cc)
  pipeloom_use_gpt_model(bench_worker)
  add_dependencies(pipeloom_benchmarks pipeloom train_gpt)
endif()
if(TARGET pipeloom_python)
  add_dependencies(pipeloom_benchmarks pipeloom_python)
endif()

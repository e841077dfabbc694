if(NOT PIPELOOM_EXECUTOR)
  return()
endif()

# The benchmarks use the trainer's model too.
add_library(gpt_model STATIC train_gpt/model.cc)
target_include_directories(gpt_model PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(gpt_model PUBLIC pipeloom::executor pipeloom::schedules)
target_precompile_headers(gpt_model REUSE_FROM pipeloom_executor)

# Links TARGET to the model, and reuses the executor's precompiled header.
function(pipeloom_use_gpt_model target)
  target_link_libraries(${target} PRIVATE gpt_model)
  pipeloom_reuse_header(${target} pipeloom_executor)
endfunction()

file(GLOB sources CONFIGURE_DEPENDS train_gpt/*.cc)
add_executable(train_gpt ${sources})
target_include_directories(train_gpt PRIVATE ${PROJECT_SOURCE_DIR})
pipeloom_reuse_header(train_gpt pipeloom_executor)
pipeloom_join_sources(train_gpt)
target_link_libraries(train_gpt PRIVATE pipeloom::pipeline CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(train_gpt PRIVATE PIPELOOM_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# The trainer spends its time in libtorch.
target_compile_options(train_gpt PRIVATE ${pipeloom_cold})
# Optimising the command line's parser only slows the build.
set_source_files_properties(train_gpt/flags.cc PROPERTIES COMPILE_OPTIONS -O0
                                                          SKIP_PRECOMPILE_HEADERS ON)

add_executable(embed embed.cc)
target_link_libraries(embed PRIVATE pipeloom::executor pipeloom::schedules)
pipeloom_reuse_header(embed pipeloom_executor)

add_executable(whole_model whole_model.cc)
target_link_libraries(whole_model PRIVATE pipeloom::pipeline)
target_compile_options(whole_model PRIVATE ${pipeloom_cold})
pipeloom_reuse_header(whole_model pipeloom_executor)

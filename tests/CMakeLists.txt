# Each NAME_test.cc is a program, and each NAME_test.py a pytest run. Both are
# found by their names and become the ctest test FOLDER.NAME.

find_package(GTest CONFIG REQUIRED)
find_package(Python 3.11 COMPONENTS Interpreter REQUIRED)

# Tests spend their time in the libraries, so optimising them only slows the build.
add_compile_options(-O0)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

# Makes the library NAME of helpers from FOLDER, with a precompiled header that
# the tests on top of it reuse.
function(pipeloom_add_test_support name folder)
  cmake_parse_arguments(ARG "" "" "LINK;PRECOMPILE" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cc)
  add_library(${name} STATIC ${sources})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PUBLIC ${ARG_LINK})
  pipeloom_join_sources(${name})
  target_precompile_headers(
    ${name} PRIVATE <gmock/gmock.h> <gtest/gtest.h> <absl/status/statusor.h>
    <absl/strings/str_cat.h> <absl/strings/str_format.h> <random> <thread> ${ARG_PRECOMPILE})
endfunction()

function(pipeloom_set_test_properties test)
  set(environment PIPELOOM_SOURCE_DIR=${PROJECT_SOURCE_DIR}
                  PIPELOOM_BUILD_DIR=${PROJECT_BINARY_DIR} OMP_NUM_THREADS=1
                  PYTHONPATH=${PROJECT_BINARY_DIR}/python)
  set_tests_properties(${test} PROPERTIES TIMEOUT 900 ENVIRONMENT "${environment}")
endfunction()

# Adds the tests in FOLDER, linked to the library SUPPORT and any further ones.
function(pipeloom_add_tests folder support)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*_test.cc)
  foreach(source ${sources})
    get_filename_component(file ${source} NAME_WE)
    string(REGEX REPLACE "_test$" "" name ${file})
    add_executable(${folder}_${file} ${source})
    target_link_libraries(${folder}_${file} PRIVATE ${support} ${ARGN} GTest::gmock_main)
    pipeloom_reuse_header(${folder}_${file} ${support})
    add_test(NAME ${folder}.${name} COMMAND ${folder}_${file} --gtest_brief=1)
    pipeloom_set_test_properties(${folder}.${name})
  endforeach()

  file(GLOB scripts CONFIGURE_DEPENDS ${folder}/*_test.py)
  foreach(script ${scripts})
    get_filename_component(file ${script} NAME_WE)
    string(REGEX REPLACE "_test$" "" name ${file})
    add_test(NAME ${folder}.${name} COMMAND Python::Interpreter -m pytest -q ${script})
    pipeloom_set_test_properties(${folder}.${name})
  endforeach()
endfunction()

pipeloom_add_test_support(test_support support LINK pipeloom::flight pipeloom::lowering
                          pipeloom::schedules pipeloom::support GTest::gmock)
if(PIPELOOM_TORCH_FOLDER)
  add_custom_command(
    OUTPUT pytorch/DualPipeV_p4_m8_v2_compute.csv
    COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/pytorch_schedules.py pytorch
    DEPENDS pytorch_schedules.py ${PIPELOOM_TORCH_FOLDER}/version.py)
  add_custom_target(pytorch_schedules ALL DEPENDS pytorch/DualPipeV_p4_m8_v2_compute.csv)
endif()
pipeloom_add_tests(ir test_support nlohmann_json::nlohmann_json)
pipeloom_add_tests(schedules test_support)
pipeloom_add_tests(lowering test_support)
pipeloom_add_tests(viz test_support pipeloom::viz)
pipeloom_add_tests(cli test_support)
pipeloom_add_tests(docs test_support)
pipeloom_add_tests(fuzz test_support)
if(PIPELOOM_INSTALL)
  pipeloom_add_tests(packaging test_support)
endif()

if(PIPELOOM_EXECUTOR)
  pipeloom_add_test_support(
    torch_test_support torch_support
    LINK test_support pipeloom::executor pipeloom::schedules pipeloom::sim
    PRECOMPILE <ATen/ATen.h> <torch/types.h> <torch/csrc/autograd/autograd.h>
               <torch/csrc/autograd/custom_function.h>)
  pipeloom_add_tests(executor torch_test_support)
  pipeloom_add_tests(pipeline torch_test_support pipeloom::pipeline)
  pipeloom_add_tests(sim torch_test_support)
  pipeloom_add_tests(examples test_support)
  pipeloom_add_tests(faults test_support)
  add_executable(fault_worker faults/worker.cc)
  target_link_libraries(fault_worker PRIVATE torch_test_support)
  pipeloom_reuse_header(fault_worker torch_test_support)
endif()
if(PIPELOOM_PYTHON)
  pipeloom_add_tests(python test_support)
endif()

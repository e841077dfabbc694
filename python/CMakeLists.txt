# Assembles an importable package in build/python/pipeloom: links to the Python
# sources, the two extension modules, and bin/pipeloom.

find_package(Python 3.11 COMPONENTS Interpreter Development.Module REQUIRED)
add_library(pipeloom_pybind11 INTERFACE)
if(PIPELOOM_EXECUTOR AND EXISTS ${Libtorch_INCLUDE_DIR}/pybind11/pybind11.h)
  # Only with PyTorch's own release of pybind11 can we take its objects, such as
  # a process group.
  target_include_directories(pipeloom_pybind11 SYSTEM INTERFACE ${Libtorch_INCLUDE_DIR})
else()
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import pybind11; print(pybind11.get_cmake_dir())"
    OUTPUT_VARIABLE pybind11_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(pybind11 3.0 CONFIG REQUIRED HINTS ${pybind11_folder})
  target_link_libraries(pipeloom_pybind11 INTERFACE pybind11::headers)
endif()

set(package ${CMAKE_CURRENT_BINARY_DIR}/pipeloom)
file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/pipeloom
     pipeloom/*.py pipeloom/*.pyi pipeloom/py.typed)
foreach(file ${files})
  get_filename_component(folder ${package}/${file} DIRECTORY)
  file(MAKE_DIRECTORY ${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/pipeloom/${file} ${package}/${file} SYMBOLIC)
endforeach()
# torch.compile finds its backends by their entry points. A wheel has those of pyproject.toml.
set(entry_points ${CMAKE_CURRENT_BINARY_DIR}/pipeloom_build_tree-0.dist-info)
file(WRITE ${entry_points}/METADATA "Metadata-Version: 2.1\nName: pipeloom-build-tree\nVersion: 0\n")
file(WRITE ${entry_points}/entry_points.txt
     "[torch_dynamo_backends]\npipeloom = pipeloom.compiled:backend\n")
add_custom_target(
  pipeloom_python ALL
  COMMAND ${CMAKE_COMMAND} -E make_directory ${package}/bin
  COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE:pipeloom> ${package}/bin/pipeloom
  COMMENT "Assembling the Python package")

# Makes the target pipeloom_python_NAME, which is the module pipeloom._NAME.
function(pipeloom_add_extension name)
  set(target pipeloom_python_${name})
  Python_add_library(${target} MODULE WITH_SOABI ${ARGN})
  set_target_properties(
    ${target} PROPERTIES OUTPUT_NAME _${name} LIBRARY_OUTPUT_DIRECTORY ${package}
                         CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE pipeloom_pybind11)
  # Bindings are slow to optimise, and spend their time in the libraries.
  target_compile_options(${target} PRIVATE -O1)
  add_dependencies(pipeloom_python ${target})
endfunction()

pipeloom_add_extension(core bindings/core.cc bindings/costs.cc)
pipeloom_join_sources(pipeloom_python_core)
target_link_libraries(pipeloom_python_core PRIVATE pipeloom::schedules pipeloom::lowering
                                                   pipeloom::support pipeloom::viz)

if(NOT PIPELOOM_EXECUTOR)
  return()
endif()

find_library(Libtorch_PYTHON_LIBRARY torch_python HINTS ${PIPELOOM_TORCH_FOLDER}/lib REQUIRED)

pipeloom_add_extension(executor bindings/executor.cc bindings/interrupt.cc bindings/measuring.cc
                       bindings/trials.cc)
pipeloom_join_sources(pipeloom_python_executor)
target_link_libraries(pipeloom_python_executor PRIVATE pipeloom::pipeline
                                                       ${Libtorch_PYTHON_LIBRARY})
pipeloom_add_extension(sim bindings/sim.cc)
target_link_libraries(pipeloom_python_sim PRIVATE pipeloom::sim ${Libtorch_PYTHON_LIBRARY})
# The version is kept in _core, which loads whichever PyTorch is installed.
target_compile_definitions(pipeloom_python_core
                           PRIVATE PIPELOOM_TORCH_VERSION="${PIPELOOM_TORCH_VERSION}")

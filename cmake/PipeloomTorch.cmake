# Chooses the PyTorch to build against, and settles PIPELOOM_EXECUTOR=AUTO.
#
# Sets PIPELOOM_TORCH_FOLDER and PIPELOOM_TORCH_VERSION if Python has a PyTorch.

function(pipeloom_locate_torch)
  # pip hides the user's packages from a build through PYTHONPATH and
  # PYTHONNOUSERSITE. With -E, the interpreter ignores both and sees them again.
  foreach(flags "" -E)
    execute_process(
      COMMAND ${Python_EXECUTABLE} ${flags} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/locate_torch.py
      OUTPUT_VARIABLE facts OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed)
    if(NOT failed)
      list(POP_FRONT facts PIPELOOM_TORCH_FOLDER PIPELOOM_TORCH_VERSION Libtorch_HINTS)
      return(PROPAGATE PIPELOOM_TORCH_FOLDER PIPELOOM_TORCH_VERSION Libtorch_HINTS)
    endif()
  endforeach()
endfunction()

if(NOT PIPELOOM_EXECUTOR)
  return()
endif()

find_package(Python COMPONENTS Interpreter QUIET)
if(Python_Interpreter_FOUND)
  pipeloom_locate_torch()
endif()

if(PIPELOOM_PYTHON AND NOT PIPELOOM_TORCH_FOLDER)
  if(PIPELOOM_EXECUTOR STREQUAL "AUTO")
    message(WARNING "${Python_EXECUTABLE} has no PyTorch, so the executor is left out. To train, "
                    "install PyTorch and then build pipeloom again.")
    set(PIPELOOM_EXECUTOR OFF)
    return()
  endif()
  message(FATAL_ERROR "${Python_EXECUTABLE} has no PyTorch. Install it first, or pass "
                      "-DPIPELOOM_PYTHON=OFF to use a libtorch of your own, or "
                      "-DPIPELOOM_EXECUTOR=OFF to leave the executor out.")
endif()
if(PIPELOOM_PYTHON)
  # The extension shares a process with this PyTorch, so no other libtorch will do.
  set(Libtorch_ROOT ${Libtorch_HINTS})
endif()

if(PIPELOOM_EXECUTOR STREQUAL "AUTO")
  find_package(Libtorch)
  set(PIPELOOM_EXECUTOR ${Libtorch_FOUND})
else()
  find_package(Libtorch REQUIRED)
endif()
if(Libtorch_FOUND AND NOT Libtorch_VERSION MATCHES "^2\\.1[0-4]\\.")
  message(WARNING "pipeloom is made for PyTorch 2.10 to 2.14, and this is ${Libtorch_VERSION}. If "
                  "the executor does not compile, PIPELOOM_EXECUTOR=OFF builds the rest.")
endif()

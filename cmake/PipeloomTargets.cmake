# How pipeloom's libraries and programs are declared.

add_compile_options(-Wall -Wextra -Wno-sign-compare -Wno-missing-field-initializers
                    -fno-semantic-interposition -fvisibility-inlines-hidden)
# By default GCC spends much of its time on collecting garbage in a small heap.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=786432>)
add_compile_definitions(PIPELOOM_VERSION="${PROJECT_VERSION}")

# The options for code off the hot path.
if(CMAKE_BUILD_TYPE STREQUAL "Release" AND NOT PIPELOOM_SANITIZE)
  set(pipeloom_cold -Og)
  # GCC refuses a header precompiled under other target options, and -O2 sets some through these.
  list(APPEND pipeloom_cold $<$<CXX_COMPILER_ID:GNU>:-fexpensive-optimizations>)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-munroll-only-small-loops PIPELOOM_HAS_UNROLL_OPTION)
  if(PIPELOOM_HAS_UNROLL_OPTION)
    list(APPEND pipeloom_cold -munroll-only-small-loops)
  endif()
endif()

# Has the program TARGET reuse the precompiled header of the library OWNER.
function(pipeloom_reuse_header target owner)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(${target} PRIVATE -fPIC)
  target_precompile_headers(${target} REUSE_FROM ${owner})
endfunction()

# Compiles TARGET's sources as one unit, which parses their headers and
# instantiates their templates once. A name in an unnamed namespace must so be
# unique in its target.
function(pipeloom_join_sources target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# pipeloom_add_library(NAME [PUBLIC dep...] [PRIVATE dep...] [COLD folder...])
#
# Makes pipeloom::NAME from the .cc files in and below the current folder. Users
# see the headers in its include/; all others are named from the repository's
# root. The libraries are shared so that a program and its plug-ins see one registry.
# A COLD folder of src/, or "top" for the rest, is off the hot path and is barely optimised.
# The cold sources are joined in one unit, and the others in a second.
function(pipeloom_add_library name)
  cmake_parse_arguments(ARG "" "" "PUBLIC;PRIVATE;COLD" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
  add_library(pipeloom_${name} SHARED ${sources})
  add_library(pipeloom::${name} ALIAS pipeloom_${name})
  set_target_properties(pipeloom_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(source ${sources})
    file(RELATIVE_PATH path ${CMAKE_CURRENT_SOURCE_DIR} ${source})
    set(folder top)
    if(path MATCHES "^src/([a-z]+)/")
      set(folder ${CMAKE_MATCH_1})
    endif()
    set(group hot)
    if(folder IN_LIST ARG_COLD)
      set(group cold)
    endif()
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_source_files_properties(
    ${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/pipeloom_${name}.dir/Unity/unity_cold_cxx.cxx
    PROPERTIES COMPILE_OPTIONS "${pipeloom_cold}")
  # A precompiled header fits only code with the same definitions.
  set_target_properties(pipeloom_${name} PROPERTIES DEFINE_SYMBOL "")
  # Until 1.0, a minor release may change the binary interface.
  set_target_properties(
    pipeloom_${name} PROPERTIES EXPORT_NAME ${name}
                                SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  target_compile_features(pipeloom_${name} PUBLIC cxx_std_20)
  target_include_directories(
    pipeloom_${name} PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
    PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(pipeloom_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()

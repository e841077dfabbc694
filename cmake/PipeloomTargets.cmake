# How pipeloom's libraries and programs are declared.

add_compile_options(-Wall -Wextra -Wno-sign-compare -Wno-missing-field-initializers
                    -fno-semantic-interposition)

# pipeloom_add_library(NAME [PUBLIC dep...] [PRIVATE dep...])
#
# Makes pipeloom::NAME from the .cc files in and below the current folder. The
# libraries are shared so that a program and its plug-ins see one registry.
function(pipeloom_add_library name)
  cmake_parse_arguments(ARG "" "" "PUBLIC;PRIVATE" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
  add_library(pipeloom_${name} SHARED ${sources} CMakeLists.txt)
  set_target_properties(pipeloom_${name} PROPERTIES LINKER_LANGUAGE CXX)
  add_library(pipeloom::${name} ALIAS pipeloom_${name})
  pipeloom_spare_hash_tables(${sources})
  # Until 1.0, a minor release may change the binary interface.
  set_target_properties(
    pipeloom_${name} PROPERTIES EXPORT_NAME ${name}
                                SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  target_compile_features(pipeloom_${name} PUBLIC cxx_std_20)
  target_include_directories(pipeloom_${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
  target_compile_definitions(pipeloom_${name} PRIVATE PIPELOOM_VERSION="${PROJECT_VERSION}")
  target_link_libraries(pipeloom_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()

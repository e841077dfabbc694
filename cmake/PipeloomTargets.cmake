# How pipeloom's libraries and programs are declared.

add_compile_options(-Wall -Wextra -Wno-sign-compare -Wno-missing-field-initializers
                    -fno-semantic-interposition)

# Compiles TARGET's SOURCES in one unit for each folder, which parses their
# headers once. A name in an unnamed namespace must so be unique in its folder.
function(pipeloom_join_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(source ${ARGN})
    file(RELATIVE_PATH path ${CMAKE_CURRENT_SOURCE_DIR} ${source})
    set(group top)
    if(path MATCHES "^src/([a-z]+)/")
      set(group ${CMAKE_MATCH_1})
    endif()
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# pipeloom_add_library(NAME [PUBLIC dep...] [PRIVATE dep...])
#
# Makes pipeloom::NAME from the .cc files in and below the current folder. Users
# see the headers in its include/; all others are named from the repository's
# root. The libraries are shared so that a program and its plug-ins see one registry.
function(pipeloom_add_library name)
  cmake_parse_arguments(ARG "" "" "PUBLIC;PRIVATE" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
  add_library(pipeloom_${name} SHARED ${sources})
  add_library(pipeloom::${name} ALIAS pipeloom_${name})
  pipeloom_join_by_folder(pipeloom_${name} ${sources})
  pipeloom_spare_hash_tables(${sources})
  # Until 1.0, a minor release may change the binary interface.
  set_target_properties(
    pipeloom_${name} PROPERTIES EXPORT_NAME ${name}
                                SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  target_compile_features(pipeloom_${name} PUBLIC cxx_std_20)
  target_include_directories(
    pipeloom_${name} PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
    PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(pipeloom_${name} PRIVATE PIPELOOM_VERSION="${PROJECT_VERSION}")
  target_link_libraries(pipeloom_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()

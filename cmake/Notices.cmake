# Gathers the licences of other people's code from the packages that it came in.

# Sets `texts` to the licence files of the conda, Debian, RPM or Python package that holds FILE.
function(pipeloom_find_licences file)
  file(REAL_PATH ${file} file)
  set(texts)
  string(REGEX MATCH "^(.*)/((lib|include)/.*)$" found ${file})
  set(prefix ${CMAKE_MATCH_1})
  set(inside ${CMAKE_MATCH_2})
  file(GLOB records ${prefix}/conda-meta/*.json)
  foreach(record ${records})
    file(READ ${record} json)
    string(FIND "${json}" "\"${inside}\"" at)
    if(at GREATER -1)
      string(JSON package ERROR_VARIABLE error GET "${json}" extracted_package_dir)
      file(GLOB_RECURSE texts ${package}/info/licenses/* ${package}/share/licenses/*)
      break()
    endif()
  endforeach()
  if(NOT texts AND prefix MATCHES "/site-packages/[^/]+$")
    file(GLOB texts ${prefix}-*.dist-info/LICENSE* ${prefix}-*.dist-info/licenses/LICENSE*)
  endif()
  foreach(query "dpkg-query;--search" "rpm;--query;--queryformat=%{NAME}:;--file")
    if(NOT texts)
      execute_process(COMMAND ${query} ${file} OUTPUT_VARIABLE owner ERROR_QUIET)
      if(owner MATCHES "^([^: ]+):")
        file(GLOB texts /usr/share/doc/${CMAKE_MATCH_1}/copyright /usr/share/licenses/${CMAKE_MATCH_1}/*)
      endif()
    endif()
  endforeach()
  set(texts ${texts} PARENT_SCOPE)
endfunction()

# Writes OUTPUT, with a part for each project that the further files belong to.
function(pipeloom_write_notices output)
  # A part of a file's path, its project, the licence, and the full text if packages only name it.
  set(known
      "libabsl_,Abseil,Apache-2.0,Apache-2.0"
      "libprotobuf,Protocol Buffers,BSD-3-Clause,"
      "libutf8_,utf8_range of Protocol Buffers,MIT,"
      "libstdc,libstdc++ of GCC,GPL-3.0 with the GCC Runtime Library Exception,GPL-3"
      "libgcc_s,libgcc of GCC,GPL-3.0 with the GCC Runtime Library Exception,"
      "CLI/CLI.hpp,CLI11,BSD-3-Clause,"
      "nlohmann/,JSON for Modern C++,MIT,"
      "rapidjson/,RapidJSON,MIT,"
      "pybind11/,pybind11,BSD-3-Clause,")
  file(WRITE ${output} "This copy of pipeloom holds code of these projects, under their own licences.\n")
  set(done)
  foreach(file ${ARGN})
    get_filename_component(title ${file} NAME)
    set(common)
    foreach(entry ${known})
      string(REGEX MATCH "^(.*),(.*),(.*),(.*)$" found "${entry}")
      string(FIND ${file} ${CMAKE_MATCH_1} at)
      if(at GREATER -1)
        set(title "${CMAKE_MATCH_2} (${CMAKE_MATCH_3})")
        set(common /usr/share/common-licenses/${CMAKE_MATCH_4})
      endif()
    endforeach()
    list(FIND done "${title}" at)
    if(at GREATER -1)
      continue()
    endif()
    list(APPEND done "${title}")
    pipeloom_find_licences(${file})
    if(NOT texts)
      message(WARNING "Found no licence text for ${title}; add it before you pass this build on.")
    endif()
    file(APPEND ${output} "\n======== ${title}\n")
    foreach(text ${texts} ${common})
      if(EXISTS ${text} AND NOT IS_DIRECTORY ${text})
        file(READ ${text} words)
        file(APPEND ${output} "\n${words}")
      endif()
    endforeach()
  endforeach()
endfunction()

# Runs at install time. Copies into `folder` the libraries that `program` loads
# and that another machine with this operating system may lack. Writes the
# `notices` for them, and for those of the `headers`.

execute_process(COMMAND ${CMAKE_COMMAND} -E env LD_LIBRARY_PATH=${search} ldd ${program} OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
if(listing MATCHES "([^\t]+) => not found")
  message(FATAL_ERROR "${program} needs ${CMAKE_MATCH_1}, which was not found.")
endif()
string(REGEX MATCHALL "=> /[^\n]+ \\(0x" libraries "${listing}")
list(TRANSFORM libraries REPLACE "^=> (.+) \\(0x$" "\\1")
list(FILTER libraries EXCLUDE REGEX "/(ld-[^/]*|lib(c|m|dl|rt|pthread|z|pipeloom_[a-z]+))\\.so[.0-9]*$")

# The C++ runtime needs a copy only if the compiler is not the system's own.
list(FILTER libraries EXCLUDE REGEX
     "^(/usr)?/lib[^/]*/([^/]+-linux-gnu/)?lib(stdc\\+\\+|gcc_s)\\.so[.0-9]*$")

cmake_path(ABSOLUTE_PATH folder BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX})
foreach(library ${libraries})
  # One file, under the name that the loader asks for.
  get_filename_component(name ${library} NAME)
  file(REAL_PATH ${library} file)
  file(INSTALL DESTINATION ${folder} TYPE FILE RENAME ${name} FILES ${file})
endforeach()

include(${CMAKE_CURRENT_LIST_DIR}/Notices.cmake)
cmake_path(ABSOLUTE_PATH notices BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX})
pipeloom_write_notices($ENV{DESTDIR}${notices} ${libraries} ${headers})

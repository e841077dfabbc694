# Runs at install time. Copies into `folder` the libraries that `program` loads
# and that another machine with this operating system may lack.

execute_process(COMMAND ldd ${program} OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
if(listing MATCHES "([^\t]+) => not found")
  message(FATAL_ERROR "${program} needs ${CMAKE_MATCH_1}, which was not found.")
endif()
string(REGEX MATCHALL "=> /[^\n]+ \\(0x" libraries "${listing}")
list(TRANSFORM libraries REPLACE "^=> (.+) \\(0x$" "\\1")
list(FILTER libraries EXCLUDE REGEX "/(ld-[^/]*|lib(c|m|dl|rt|pthread|z|pipeloom_[a-z]+))\\.so[.0-9]*$")

# In a wheel, the process has a C++ runtime already, and PyTorch must share it.
# The archive needs a copy if the compiler is not the system's own.
set(runtime "lib(stdc\\+\\+|gcc_s)\\.so[.0-9]*$")
if(NOT for_wheel)
  set(runtime "^(/usr)?/lib[^/]*/([^/]+-linux-gnu/)?${runtime}")
endif()
list(FILTER libraries EXCLUDE REGEX "${runtime}")

cmake_path(ABSOLUTE_PATH folder BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX})
foreach(library ${libraries})
  # One file, under the name that the loader asks for.
  get_filename_component(name ${library} NAME)
  file(REAL_PATH ${library} file)
  file(INSTALL DESTINATION ${folder} TYPE FILE RENAME ${name} FILES ${file})
endforeach()

# cmake -DINCLUDE=FOLDER -DOUTPUT=FILE -P ListSavedVariables.cmake
#
# Lists the members in which libtorch's derivatives save tensors. They are public, but C++ has no way
# to go through them, and they differ from release to release.

file(READ ${INCLUDE}/torch/csrc/autograd/generated/Functions.h header)
string(REGEX MATCHALL "struct TORCH_API [A-Za-z0-9_]+|\n  (std::vector<)?SavedVariable>? [A-Za-z0-9_]+"
             found "${header}")
set(lines "")
foreach(each ${found})
  string(REGEX MATCH "[A-Za-z0-9_]+$" name "${each}")
  if(each MATCHES "^struct")
    set(node ${name})
  else()
    string(APPEND lines "PIPELOOM_SAVED(${node}, ${name})\n")
  endif()
endforeach()
if(NOT lines)
  message(FATAL_ERROR "This libtorch's generated/Functions.h shows no saved variables")
endif()
file(CONFIGURE OUTPUT ${OUTPUT} CONTENT "${lines}")

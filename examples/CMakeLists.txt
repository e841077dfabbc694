if(NOT PIPELOOM_EXECUTOR)
  return()
endif()

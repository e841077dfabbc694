if(NOT PIPELOOM_EXECUTOR)
  return()
endif()

add_executable(embed embed.cc)
target_link_libraries(embed PRIVATE pipeloom::executor pipeloom::schedules)

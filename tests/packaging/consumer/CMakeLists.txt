# A user's project. It takes pipeloom from its installed package, or from the
# checkout that CHECKOUT names.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

if(CHECKOUT)
  add_subdirectory(${CHECKOUT} pipeloom EXCLUDE_FROM_ALL)
else()
  find_package(pipeloom 0.1 REQUIRED COMPONENTS ${COMPONENTS})
endif()

foreach(layer ir schedules lowering viz)
  list(APPEND core pipeloom::${layer})
endforeach()
add_executable(check check.cc)
target_link_libraries(check PRIVATE ${core})
add_custom_target(validate ALL COMMAND pipeloom::command validate 1f1b:p=2,m=4)

# RECIPE holds the manual's lines for linking a trainer.
if(EXAMPLE)
  add_executable(trainer ${EXAMPLE})
  include(${RECIPE})
endif()

# A project of its own, built against an installed pipeloom. See docs/plugins.md.
cmake_minimum_required(VERSION 3.25)
project(store_transport LANGUAGES CXX)

find_package(pipeloom 0.1 REQUIRED COMPONENTS executor)
add_library(store_transport MODULE store_transport.cc)
target_link_libraries(store_transport PRIVATE pipeloom::executor)

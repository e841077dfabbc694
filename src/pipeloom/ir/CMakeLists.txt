pipeloom_add_library(
  ir
  PUBLIC absl::status absl::statusor absl::strings absl::str_format absl::span
         absl::flat_hash_map absl::flat_hash_set absl::time
  PRIVATE nlohmann_json::nlohmann_json protobuf::libprotobuf)

set(generated ${PROJECT_BINARY_DIR}/generated)
set(schema pipeloom/ir/formats/pipeloom)
add_custom_command(
  OUTPUT ${generated}/${schema}.pb.cc ${generated}/${schema}.pb.h
  COMMAND ${CMAKE_COMMAND} -E make_directory ${generated}
  COMMAND protobuf::protoc --cpp_out=${generated} --proto_path=${PROJECT_SOURCE_DIR}/src
          ${schema}.proto
  DEPENDS ${PROJECT_SOURCE_DIR}/src/${schema}.proto
  VERBATIM)
add_custom_target(pipeloom_ir_schema DEPENDS ${generated}/${schema}.pb.h)
add_dependencies(pipeloom_generated pipeloom_ir_schema)
add_dependencies(pipeloom_ir pipeloom_ir_schema)
target_sources(pipeloom_ir PRIVATE ${generated}/${schema}.pb.cc)
target_include_directories(pipeloom_ir SYSTEM PRIVATE ${generated})
set_source_files_properties(${generated}/${schema}.pb.cc PROPERTIES COMPILE_OPTIONS -w)

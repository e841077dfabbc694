pipeloom_add_library(
  ir
  PUBLIC absl::status absl::statusor absl::strings absl::str_format absl::span
         absl::flat_hash_map absl::flat_hash_set absl::time
  PRIVATE pipeloom::support nlohmann_json::nlohmann_json protobuf::libprotobuf
  COLD estimate validate)

set(generated ${PROJECT_BINARY_DIR}/generated)
set(schema_folder ${CMAKE_CURRENT_SOURCE_DIR}/src/formats)
add_custom_command(
  OUTPUT ${generated}/pipeloom.pb.cc ${generated}/pipeloom.pb.h
  COMMAND ${CMAKE_COMMAND} -E make_directory ${generated}
  COMMAND protobuf::protoc --cpp_out=${generated} --proto_path=${schema_folder} pipeloom.proto
  DEPENDS ${schema_folder}/pipeloom.proto
  VERBATIM)
add_custom_target(pipeloom_ir_schema DEPENDS ${generated}/pipeloom.pb.h)
add_dependencies(pipeloom_generated pipeloom_ir_schema)
add_dependencies(pipeloom_ir pipeloom_ir_schema)
target_sources(pipeloom_ir PRIVATE ${generated}/pipeloom.pb.cc)
target_include_directories(pipeloom_ir SYSTEM PRIVATE ${generated})
set_source_files_properties(${generated}/pipeloom.pb.cc PROPERTIES COMPILE_OPTIONS "-w;${pipeloom_cold}")

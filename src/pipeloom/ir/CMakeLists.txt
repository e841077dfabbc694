pipeloom_add_library(
  ir
  PUBLIC absl::status absl::statusor absl::strings absl::str_format absl::span
         absl::flat_hash_map absl::flat_hash_set absl::time
  PRIVATE nlohmann_json::nlohmann_json)

pipeloom_add_library(
  support
  PUBLIC absl::status absl::statusor absl::strings absl::str_format
  PRIVATE nlohmann_json::nlohmann_json)

# Its config file names the folder differently in each release.
find_path(RapidJSON_INCLUDE_DIR rapidjson/reader.h REQUIRED)
target_include_directories(pipeloom_support SYSTEM PRIVATE ${RapidJSON_INCLUDE_DIR})

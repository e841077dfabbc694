pipeloom_add_library(
  support
  PUBLIC absl::status absl::statusor absl::strings absl::str_format
  PRIVATE nlohmann_json::nlohmann_json
  COLD top)

# Its config file names the folder differently in each release.
find_path(RapidJSON_INCLUDE_DIR rapidjson/reader.h REQUIRED)
target_include_directories(pipeloom_support SYSTEM PRIVATE ${RapidJSON_INCLUDE_DIR})

target_precompile_headers(
  pipeloom_support PRIVATE <absl/status/statusor.h> <absl/strings/str_cat.h>
  <absl/strings/str_format.h> <absl/strings/str_join.h> <algorithm> <map> <set>)

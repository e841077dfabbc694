pipeloom_add_library(
  flight PUBLIC pipeloom::ir PRIVATE pipeloom::support nlohmann_json::nlohmann_json COLD top)

pipeloom_add_library(
  pipeline
  PUBLIC pipeloom::executor pipeloom::schedules
  PRIVATE pipeloom::support pipeloom::viz nlohmann_json::nlohmann_json
  COLD top)

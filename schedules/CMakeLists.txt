pipeloom_add_library(schedules PUBLIC pipeloom::ir PRIVATE pipeloom::support COLD patterns)

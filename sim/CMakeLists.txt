pipeloom_add_library(sim PUBLIC pipeloom::executor)

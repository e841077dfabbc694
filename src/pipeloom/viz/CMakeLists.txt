pipeloom_add_library(viz PUBLIC pipeloom::ir pipeloom::lowering)

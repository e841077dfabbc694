pipeloom_add_library(lowering PUBLIC pipeloom::ir PRIVATE Threads::Threads)

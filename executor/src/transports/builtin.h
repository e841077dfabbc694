// The registry's entries for pipeloom's own transports.

#ifndef PIPELOOM_EXECUTOR_SRC_TRANSPORTS_BUILTIN_H_
#define PIPELOOM_EXECUTOR_SRC_TRANSPORTS_BUILTIN_H_

#include <vector>

#include "pipeloom/executor/transport_registry.h"

namespace pipeloom::internal {

std::vector<TransportFactory> BuiltinTransports();

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_TRANSPORTS_BUILTIN_H_

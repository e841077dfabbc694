// C10dOptions::new_backend for the simulated accelerator.

#ifndef PIPELOOM_SIM_SRC_NCCL_BACKEND_MAKER_H_
#define PIPELOOM_SIM_SRC_NCCL_BACKEND_MAKER_H_

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "pipeloom/executor/transports/c10d.h"
#include "pipeloom/executor/transports/nccl.h"
#include "sim/src/nccl/backend.h"

namespace pipeloom::sim::internal {

inline decltype(C10dOptions::new_backend) BackendMaker(
    std::shared_ptr<NcclApi> api, c10::Device device) {
  return [api = std::move(api), device](
             const c10::intrusive_ptr<c10d::Store>& store, int rank,
             const std::vector<int>& members) {
    const auto wire =
        MakeNcclTransport(World{store, rank, static_cast<int>(members.size())},
                          {.device = device, .api = api});
    TORCH_CHECK(wire.ok(), std::string(wire.status().message()));
    return MakeBackend(*wire);
  };
}

}  // namespace pipeloom::sim::internal

#endif  // PIPELOOM_SIM_SRC_NCCL_BACKEND_MAKER_H_

#include "executor/src/transports/builtin.h"

#include <map>
#include <mutex>
#include <random>
#include <string>

#include "absl/strings/str_cat.h"
#include "pipeloom/executor/transports/gloo.h"
#include "pipeloom/executor/transports/local.h"
#include "pipeloom/executor/transports/nccl.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

using Made = absl::StatusOr<std::shared_ptr<Transport>>;

// Rank 0 makes all the ends, and leaves the others' for them to pick up.
Made MakeLocal(const TransportSetup& setup) {
  static auto* const mutex = new std::mutex;
  static auto* const left =
      new std::map<std::string, std::shared_ptr<Transport>>;
  const std::string key = "local group";
  if (setup.rank == 0) {
    std::random_device random;
    const std::string group = absl::StrCat(random(), "-", random(), "/");
    const std::lock_guard lock(*mutex);
    for (auto& end : MakeLocalTransports(setup.size)) {
      (*left)[absl::StrCat(group, end->rank())] = end;
    }
    setup.store->set(key, group);
  }
  setup.store->wait({key}, setup.timeout);
  const std::string mine =
      absl::StrCat(setup.store->get_to_str(key), setup.rank);
  const std::lock_guard lock(*mutex);
  if (auto end = left->extract(mine)) return std::move(end.mapped());
  return absl::InvalidArgumentError(
      "the ranks of the local transport must be threads of one process");
}

Made MakeGloo(const TransportSetup& setup) {
  PIPELOOM_ASSIGN_OR_RETURN(
      auto transport,
      MakeGlooTransport(setup.world(), {.ranks = setup.world_ranks,
                                        .timeout = setup.timeout}));
  return transport;
}

Made MakeNccl(const TransportSetup& setup) {
  return MakeNcclTransport(setup.world(), {.device = setup.device,
                                           .ranks = setup.world_ranks,
                                           .timeout = setup.timeout});
}

}  // namespace

std::vector<TransportFactory> BuiltinTransports() {
  return {
      {.name = "local", .make = MakeLocal, .joins_threads = true},
      {.name = "gloo", .make = MakeGloo, .is_default = true},
      {.name = "nccl",
       .device_type = c10::kCUDA,
       .make = MakeNccl,
       .check = [] { return SystemNcclApi().status(); },
       .is_default = true},
  };
}

}  // namespace pipeloom::internal

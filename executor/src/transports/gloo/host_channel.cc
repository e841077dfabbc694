#include "executor/src/transports/gloo/host_channel.h"

#include <filesystem>
#include <fstream>
#include <numeric>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "executor/src/transports/meeting.h"
#include "executor/src/transports/timeout.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/executor/transports/gloo.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// The same in two processes exactly if they share a loopback interface.
std::string LoopbackIdentity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return boot +
         std::filesystem::read_symlink("/proc/thread-self/ns/net").string();
}

}  // namespace

absl::StatusOr<std::shared_ptr<Transport>> OpenGlooBeside(
    const Transport& group, const c10::intrusive_ptr<c10d::Store>& store,
    std::chrono::milliseconds timeout) {
  return Catching([&]() -> absl::StatusOr<std::shared_ptr<Transport>> {
    World world = {.store = store, .rank = group.rank(), .size = group.size()};
    std::vector<int> ranks(world.size);
    std::iota(ranks.begin(), ranks.end(), 0);
    PIPELOOM_ASSIGN_OR_RETURN(world.store, Meet(world, ranks, timeout));

    const std::string mine = LoopbackIdentity();
    world.store->set(absl::StrCat("host/", world.rank), mine);
    for (const int rank : ranks) {
      const std::string key = absl::StrCat("host/", rank);
      world.store->wait({key}, Bounded(timeout));
      world.single_host &= world.store->get_to_str(key) == mine;
    }
    const auto made = MakeGlooTransport(world, {.timeout = timeout});
    if (made.ok()) return *made;
    return absl::UnavailableError(
        absl::StrCat(made.status().message(),
                     "; set GLOO_SOCKET_IFNAME to an interface on which the "
                     "hosts reach each other"));
  });
}

}  // namespace pipeloom::internal

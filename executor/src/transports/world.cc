#include "pipeloom/executor/transports/world.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "executor/src/transports/timeout.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {
namespace {

using std::chrono::milliseconds;

constexpr char kLoopback[] = "127.0.0.1";

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

absl::Status NotSetError(const char* name) {
  return absl::InvalidArgumentError(absl::StrCat(
      name,
      " is not set; start the program with torchrun, or set RANK, WORLD_SIZE, "
      "MASTER_ADDR and MASTER_PORT"));
}

absl::StatusOr<int> Number(const char* name, int least, int most) {
  const std::string text = Variable(name);
  if (text.empty()) return NotSetError(name);
  int value = 0;
  if (absl::SimpleAtoi(text, &value) && value >= least && value <= most) {
    return value;
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is \"%s\", but must be a number from %d to %d", name,
                      text, least, most));
}

// Kubeflow gives "localhost" as the address to its master's pod, and that pod's
// name to all others.
bool NamesOtherHosts() {
  const auto is_other_than = [](const char* name, const char* usual) {
    return !Variable(name).empty() && Variable(name) != usual;
  };
  return !Variable("LOCAL_WORLD_SIZE").empty() ||
         is_other_than("PET_NNODES", "1") ||
         is_other_than("GLOO_SOCKET_IFNAME", "lo") ||
         (!Variable("KUBERNETES_SERVICE_HOST").empty() &&
          Variable("HOSTNAME").ends_with("-master-0"));
}

// Left to itself, TCPStore listens on every interface. If the port is taken,
// it either finds this process's own store there or reports the clash.
std::optional<int> ListenOnLoopback(int port) {
  const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (fd < 0) return std::nullopt;
  const int on = 1;
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(port);
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  if (bind(fd, reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0 &&
      listen(fd, SOMAXCONN) == 0) {
    return fd;
  }
  close(fd);
  return std::nullopt;
}

}  // namespace

int LaunchedRanks() {
  int most = 0;
  for (const char* name :
       {"WORLD_SIZE", "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE",
        "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}) {
    if (int ranks = 0; absl::SimpleAtoi(Variable(name), &ranks))
      most = std::max(most, ranks);
  }
  return most;
}

absl::StatusOr<World> WorldFromEnvironment(milliseconds timeout) {
  constexpr int kMost = std::numeric_limits<int>::max();
  World world;
  PIPELOOM_ASSIGN_OR_RETURN(world.size, Number("WORLD_SIZE", 1, kMost));
  PIPELOOM_ASSIGN_OR_RETURN(world.rank, Number("RANK", 0, world.size - 1));
  if (!Variable("LOCAL_RANK").empty()) {
    PIPELOOM_ASSIGN_OR_RETURN(world.local_rank, Number("LOCAL_RANK", 0, kMost));
  }
  PIPELOOM_ASSIGN_OR_RETURN(const int port, Number("MASTER_PORT", 1, 65535));
  std::string host = Variable("MASTER_ADDR");
  if (host.empty()) return NotSetError("MASTER_ADDR");

  const std::string here = Variable("LOCAL_WORLD_SIZE");
  world.single_host =
      here == absl::StrCat(world.size) || world.size == 1 ||
      ((host == "localhost" || host == kLoopback) && !NamesOtherHosts());
  // torchrun gives this machine's name, which may not resolve.
  if (world.single_host) host = kLoopback;

  c10d::TCPStoreOptions options;
  options.port = port;
  options.isServer =
      world.rank == 0 && Variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
  options.waitWorkers = false;
  options.timeout = internal::Bounded(timeout);
  options.multiTenant = true;
  if (options.isServer && world.single_host) {
    options.masterListenFd = ListenOnLoopback(port);
  }
  const absl::Status connected = Catching([&] {
    world.store = c10::make_intrusive<c10d::TCPStore>(host, options);
    return absl::OkStatus();
  });
  if (connected.ok()) return world;
  return absl::UnavailableError(absl::StrFormat(
      "rank %d cannot %s the store at %s:%d: %s", world.rank,
      options.isServer ? "serve" : "reach", host, port, connected.message()));
}

}  // namespace pipeloom

#include "pipeloom/executor/transports/world.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {
namespace {

using Clock = std::chrono::steady_clock;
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

// Polls until `done`, and returns false at the deadline.
template <typename Done>
bool Await(Clock::time_point deadline, Done done) {
  for (milliseconds pause(1); !done();
       pause = std::min(2 * pause, milliseconds(100))) {
    if (Clock::now() >= deadline) return false;
    std::this_thread::sleep_for(pause);
  }
  return true;
}

// A store may hold the keys of processes that have since been restarted, and
// machines need not agree on the number of restarts. So each guest draws a new
// ticket, and the host answers every guest's latest ticket with a new room,
// until the guest shows up in it.
std::string TicketKey(int rank) { return absl::StrCat("ticket/", rank); }
std::string AnswerKey(int rank, int64_t ticket) {
  return absl::StrCat("answer/", rank, "/", ticket);
}
std::string PresenceKey(const std::string& room, int rank) {
  return absl::StrCat(room, "/present/", rank);
}

std::string Host(c10d::Store& store, std::vector<int> missing,
                 Clock::time_point deadline) {
  const std::string room = absl::StrCat("room", store.add("rooms", 1));
  const auto has_come = [&](int rank) {
    if (store.check({PresenceKey(room, rank)})) return true;
    store.compareSet(AnswerKey(rank, store.add(TicketKey(rank), 0)), "", room);
    return false;
  };
  const bool complete = Await(deadline, [&] {
    std::erase_if(missing, has_come);
    return missing.empty();
  });
  const std::string absent = absl::StrCat(
      missing.size() == 1 ? "rank " : "ranks ", absl::StrJoin(missing, ", "));
  store.set(room + "/absent", complete ? "nobody" : absent);
  return room;
}

std::optional<std::string> Visit(c10d::Store& store, int rank,
                                 Clock::time_point deadline) {
  const std::string key = AnswerKey(rank, store.add(TicketKey(rank), 1));
  if (!Await(deadline, [&] { return store.check({key}); })) return std::nullopt;
  std::string room = store.get_to_str(key);
  store.set(PresenceKey(room, rank), "yes");
  return room;
}

}  // namespace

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

  world.single_host = host == "localhost" || host == kLoopback ||
                      Variable("LOCAL_WORLD_SIZE") == absl::StrCat(world.size);
  // torchrun gives this machine's name, which may not resolve.
  if (world.single_host) host = kLoopback;

  c10d::TCPStoreOptions options;
  options.port = port;
  options.isServer =
      world.rank == 0 && Variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
  options.waitWorkers = false;
  options.timeout = timeout;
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

absl::StatusOr<c10::intrusive_ptr<c10d::Store>> Meet(
    const World& world, const std::vector<int>& ranks, milliseconds timeout) {
  if (!world.store) return absl::InvalidArgumentError("the World has no store");
  const std::set<int> distinct(ranks.begin(), ranks.end());
  const std::string list = absl::StrJoin(ranks, ",");
  if (distinct.size() != ranks.size() || !distinct.contains(world.rank) ||
      *distinct.begin() < 0 || *distinct.rbegin() >= world.size) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "rank %d of %d cannot join the group [%s]: its ranks must be distinct, "
        "of the world, and include this one",
        world.rank, world.size, list));
  }
  const auto late = [&](const std::string& who) {
    return absl::DeadlineExceededError(
        absl::StrFormat("%s did not join the group [%s] within %g s", who, list,
                        timeout.count() / 1e3));
  };
  return Catching([&]() -> absl::StatusOr<c10::intrusive_ptr<c10d::Store>> {
    const Clock::time_point deadline = Clock::now() + timeout;
    const auto store = c10::make_intrusive<c10d::PrefixStore>(
        absl::StrCat("pipeloom/", list), world.store);
    const std::optional<std::string> room =
        world.rank == ranks[0]
            ? Host(*store, {ranks.begin() + 1, ranks.end()}, deadline)
            : Visit(*store, world.rank, deadline);
    if (!room) return late(absl::StrCat("rank ", ranks[0]));
    // The host gives its verdict at most one timeout after it has answered.
    const std::string verdict = *room + "/absent";
    if (!Await(Clock::now() + timeout + std::chrono::seconds(1),
               [&] { return store->check({verdict}); })) {
      return late(absl::StrCat("rank ", ranks[0]));
    }
    const std::string absent = store->get_to_str(verdict);
    if (absent != "nobody") return late(absent);
    return c10::intrusive_ptr<c10d::Store>(
        c10::make_intrusive<c10d::PrefixStore>(*room, store));
  });
}

}  // namespace pipeloom

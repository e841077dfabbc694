#include "executor/src/transports/c10d/neighbours.h"

#include <ATen/ATen.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string_view>
#include <utility>

#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// The lower rank offers the socket that it has, and a new one. The higher
// answers with the id of the one that it takes, or 0.
struct SocketOffer {
  LocalSocket::Id known = 0;
  Invitation invitation;
};

// The latest socket of each origin to each peer.
class SocketRegistry {
 public:
  static SocketRegistry& Get() {
    static auto* const registry = new SocketRegistry;
    return *registry;
  }

  std::shared_ptr<LocalSocket> Find(const void* origin, int peer) {
    const std::lock_guard lock(mutex_);
    const auto found = sockets_.find({origin, peer});
    return found == sockets_.end() ? nullptr : found->second.lock();
  }

  void Put(const void* origin, int peer,
           const std::shared_ptr<LocalSocket>& socket) {
    const std::lock_guard lock(mutex_);
    std::erase_if(sockets_,
                  [](const auto& entry) { return entry.second.expired(); });
    sockets_[{origin, peer}] = socket;
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<const void*, int>, std::weak_ptr<LocalSocket>> sockets_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<LocalSocket>> GreetNeighbour(
    const Transport& transport, int peer,
    const std::function<absl::Status(const Transfer&)>& move) {
  using enum Transfer::Direction;
  const auto pass = [&](Transfer::Direction direction, auto& value) {
    const at::Tensor bytes = at::detail::empty_cpu({sizeof value}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &value, sizeof value);
    absl::Status status = move({direction, peer, bytes});
    if (status.ok()) std::memcpy(&value, bytes.const_data_ptr(), sizeof value);
    return status;
  };
  const char* const setting = std::getenv("PIPELOOM_LOCAL_SOCKETS");
  const bool wanted = setting == nullptr || std::string_view(setting) != "0";
  SocketRegistry& registry = SocketRegistry::Get();
  std::shared_ptr<LocalSocket> known = registry.Find(transport.origin(), peer);
  std::shared_ptr<LocalSocket> taken;
  SocketOffer offer;
  LocalSocket::Id answer = 0;
  if (transport.rank() < peer) {
    LocalListener listener;
    if (wanted) offer = {known ? known->id() : 0, listener.invitation()};
    PIPELOOM_RETURN_IF_ERROR(pass(kSend, offer));
    PIPELOOM_RETURN_IF_ERROR(pass(kRecv, answer));
    if (answer == 0) return nullptr;
    if (answer == offer.known) return known;
    PIPELOOM_ASSIGN_OR_RETURN(taken, listener.Accept());
  } else {
    PIPELOOM_RETURN_IF_ERROR(pass(kRecv, offer));
    if (wanted) {
      taken = known && known->id() == offer.known
                  ? known
                  : ConnectLocally(offer.invitation);
    }
    if (taken) answer = taken->id();
    PIPELOOM_RETURN_IF_ERROR(pass(kSend, answer));
    if (!taken) return nullptr;
  }
  registry.Put(transport.origin(), peer, taken);
  return taken;
}

void ShutNeighbours(const Transport& transport) {
  for (int peer = 0; peer < transport.size(); ++peer) {
    if (const auto socket =
            SocketRegistry::Get().Find(transport.origin(), peer))
      socket->Shut();
  }
}

}  // namespace pipeloom::internal

// Transports by name and device type, and plug-ins that add more. "local" and
// "gloo" on the CPU and "nccl" on CUDA are built in. All of this is safe from
// any thread.

#ifndef PIPELOOM_EXECUTOR_TRANSPORT_REGISTRY_H_
#define PIPELOOM_EXECUTOR_TRANSPORT_REGISTRY_H_

#include <c10/core/Device.h>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pipeloom/executor/stage.h"
#include "pipeloom/executor/transport.h"
#include "pipeloom/executor/transports/world.h"

namespace pipeloom {

// What a transport's constructor is given. Its members have met, and its device
// has been checked and initialised.
struct TransportSetup {
  // Shared by this group's members alone, for exchanging addresses or ids.
  c10::intrusive_ptr<c10d::Store> store;
  int rank = 0;
  int size = 1;
  c10::Device device = c10::kCPU;
  // Each member's rank in the whole job.
  std::vector<int> world_ranks;
  bool single_host = true;
  std::chrono::milliseconds timeout{};

  // For a function that takes a World, with `world_ranks` as the group's ranks.
  World world() const;
};

struct TransportFactory {
  std::string name;
  c10::DeviceType device_type = c10::kCPU;
  // May throw.
  std::function<absl::StatusOr<std::shared_ptr<Transport>>(
      const TransportSetup&)>
      make;
  // Optional. Says why it cannot be used here, beyond its device's absence.
  std::function<absl::Status()> check;
  // Whether a device of this type gets it when no name is given. A type's only
  // transport always does.
  bool is_default = false;
  // Its ranks are threads of one process, and not processes.
  bool joins_threads = false;
};

// Returns AlreadyExists if the device type has a transport of that name, or if
// this would be its second default.
absl::Status RegisterTransport(TransportFactory factory);

// Registers a class that has a constructor from a TransportSetup.
template <typename T>
absl::Status RegisterTransport(const std::string& name,
                               c10::DeviceType device_type) {
  return RegisterTransport(
      {.name = name,
       .device_type = device_type,
       .make = [](const TransportSetup& setup) -> std::shared_ptr<Transport> {
         return std::make_shared<T>(setup);
       }});
}

struct TransportInfo {
  std::string name;
  c10::DeviceType device_type = c10::kCPU;
  // OK, or why it cannot be used here.
  absl::Status availability;
  bool joins_threads = false;
};

// In the order of their registration, with those of $PIPELOOM_PLUGINS that
// load.
std::vector<TransportInfo> ListTransports();

// At least one of `name` and `device` must be given.
struct TransportOptions {
  // By default, the default one of the device's type.
  std::string name;
  // By default, of the named transport's type. An accelerator without an index
  // gets the world's local rank.
  std::optional<c10::Device> device;
  // By default WorldFromEnvironment(). For "local", each thread gives its own,
  // on one c10d::HashStore.
  std::optional<World> world;
  // The group's members, as ranks of the world, in the order of their ranks in
  // the group. Empty means the whole world.
  std::vector<int> ranks;
  std::chrono::milliseconds timeout = std::chrono::minutes(5);
};

// Makes this rank's end of a new group; only its members call this. A choice
// that is unknown or unavailable is refused before any peer is contacted, with
// the reason and a list of what there is. Nothing else is ever tried instead.
//
// First loads the plug-ins in $PIPELOOM_PLUGINS, a list of paths with colons.
absl::StatusOr<std::shared_ptr<Transport>> MakeTransport(
    const TransportOptions& options);

// The one device that the stages' weights are on, for TransportOptions::device.
// Fails if there are none, or if they are on several.
absl::StatusOr<c10::Device> DeviceOf(absl::Span<const Stage> stages);

// Loads a shared library that uses PIPELOOM_PLUGIN, and runs its function. A
// library is never unloaded; loading it again repeats the first result.
absl::Status LoadPlugin(const std::string& path);

// Changes whenever a plug-in must be built again.
inline constexpr int kPluginInterface = 3;

}  // namespace pipeloom

// Begins the definition of a plug-in's function, at global scope. It registers
// what the plug-in has, and returns an absl::Status.
#define PIPELOOM_PLUGIN()                                                     \
  static absl::Status PipeloomPlugin();                                       \
  extern "C" [[gnu::visibility("default")]] int pipeloom_plugin_interface() { \
    return ::pipeloom::kPluginInterface;                                      \
  }                                                                           \
  extern "C" [[gnu::visibility("default")]] void pipeloom_plugin_start(       \
      absl::Status* result) {                                                 \
    *result = PipeloomPlugin();                                               \
  }                                                                           \
  static absl::Status PipeloomPlugin()

#endif  // PIPELOOM_EXECUTOR_TRANSPORT_REGISTRY_H_

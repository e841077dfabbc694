#include "pipeloom/executor/transport_registry.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "executor/src/startup/devices.h"
#include "executor/src/transports/builtin.h"
#include "executor/src/transports/meeting.h"
#include "executor/src/transports/timeout.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<TransportFactory> factories = internal::BuiltinTransports();
  // Held while a plug-in starts, which may register and load others.
  std::recursive_mutex plugin_mutex;
  std::map<void*, absl::Status> plugins;
};

// Never destroyed, since its functions may be a plug-in's.
Registry& TheRegistry() {
  static auto* const registry = new Registry;
  return *registry;
}

std::vector<TransportFactory> Factories() {
  const std::lock_guard lock(TheRegistry().mutex);
  return TheRegistry().factories;
}

std::string NameOf(c10::DeviceType type) { return c10::Device(type).str(); }

absl::Status Availability(const TransportFactory& factory) {
  PIPELOOM_RETURN_IF_ERROR(CountDevices(factory.device_type).status());
  return factory.check ? Catching(factory.check) : absl::OkStatus();
}

absl::Status Refusal(absl::StatusCode code, std::string text) {
  absl::StrAppend(&text, ". The transports are:");
  for (const TransportInfo& info : ListTransports()) {
    absl::StrAppend(&text, "\n  ", info.name, " on ", NameOf(info.device_type),
                    info.availability.ok() ? "" : ", unavailable: ",
                    info.availability.message());
  }
  return {code, text};
}

absl::StatusOr<TransportFactory> Choose(const TransportOptions& options) {
  const bool named = !options.name.empty();
  if (!named && !options.device) {
    return Refusal(absl::StatusCode::kInvalidArgument,
                   "give a transport's name, or a device");
  }
  std::vector<TransportFactory> matches = Factories();
  std::erase_if(matches, [&](const TransportFactory& factory) {
    return (named && factory.name != options.name) ||
           (options.device && factory.device_type != options.device->type());
  });
  if (!named && std::ranges::any_of(matches, &TransportFactory::is_default)) {
    std::erase_if(matches, [](const auto& f) { return !f.is_default; });
  }
  const std::string wanted = absl::StrCat(
      "transport", named ? absl::StrCat(" \"", options.name, "\"") : "",
      options.device ? " for " + NameOf(options.device->type()) : "");
  if (matches.empty()) {
    return Refusal(absl::StatusCode::kNotFound, "there is no " + wanted);
  }
  if (matches.size() > 1) {
    return Refusal(absl::StatusCode::kInvalidArgument,
                   absl::StrCat("there is more than one ", wanted, "; give a ",
                                named ? "device" : "name"));
  }
  const absl::Status available = Availability(matches[0]);
  if (available.ok()) return matches[0];
  return Refusal(absl::StatusCode::kUnavailable,
                 absl::StrCat("the transport \"", matches[0].name,
                              "\" is unavailable: ", available.message()));
}

absl::Status LoadPluginsOfEnvironment() {
  const char* paths = std::getenv("PIPELOOM_PLUGINS");
  if (paths == nullptr) return absl::OkStatus();
  for (absl::string_view path : absl::StrSplit(paths, ':', absl::SkipEmpty())) {
    const absl::Status status = LoadPlugin(std::string(path));
    if (status.ok()) continue;
    return {status.code(),
            absl::StrCat("PIPELOOM_PLUGINS: ", status.message())};
  }
  return absl::OkStatus();
}

absl::Status StartPlugin(void* library) {
  const auto interface =
      reinterpret_cast<int (*)()>(dlsym(library, "pipeloom_plugin_interface"));
  const auto start = reinterpret_cast<void (*)(absl::Status*)>(
      dlsym(library, "pipeloom_plugin_start"));
  if (interface == nullptr || start == nullptr) {
    return absl::InvalidArgumentError("it does not use PIPELOOM_PLUGIN");
  }
  if (interface() != kPluginInterface) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "it was built for plug-in interface %d, and this pipeloom has %d",
        interface(), kPluginInterface));
  }
  return Catching([&] {
    absl::Status status;
    start(&status);
    return status;
  });
}

}  // namespace

World TransportSetup::world() const {
  return {.store = store,
          .rank = world_ranks.at(rank),
          .size = std::ranges::max(world_ranks) + 1,
          .single_host = single_host};
}

absl::Status RegisterTransport(TransportFactory factory) {
  if (factory.name.empty() || !factory.make) {
    return absl::InvalidArgumentError(
        "a transport needs a name, and a function that makes it");
  }
  const std::lock_guard lock(TheRegistry().mutex);
  for (const TransportFactory& other : TheRegistry().factories) {
    if (other.device_type != factory.device_type) continue;
    const bool same_name = other.name == factory.name;
    if (same_name || (other.is_default && factory.is_default)) {
      return absl::AlreadyExistsError(absl::StrFormat(
          "%s already has the %stransport \"%s\"", NameOf(other.device_type),
          same_name ? "" : "default ", other.name));
    }
  }
  TheRegistry().factories.push_back(std::move(factory));
  return absl::OkStatus();
}

std::vector<TransportInfo> ListTransports() {
  LoadPluginsOfEnvironment().IgnoreError();
  std::vector<TransportInfo> list;
  for (const TransportFactory& factory : Factories()) {
    list.push_back({factory.name, factory.device_type, Availability(factory),
                    factory.joins_threads});
  }
  return list;
}

absl::StatusOr<std::shared_ptr<Transport>> MakeTransport(
    const TransportOptions& options) {
  return Catching([&]() -> absl::StatusOr<std::shared_ptr<Transport>> {
    PIPELOOM_RETURN_IF_ERROR(LoadPluginsOfEnvironment());
    PIPELOOM_ASSIGN_OR_RETURN(const TransportFactory factory, Choose(options));
    PIPELOOM_ASSIGN_OR_RETURN(
        const World world,
        options.world ? *options.world : WorldFromEnvironment(options.timeout));
    TransportSetup setup = {.world_ranks = options.ranks,
                            .single_host = world.single_host,
                            .timeout = internal::Bounded(options.timeout)};
    PIPELOOM_ASSIGN_OR_RETURN(
        setup.device,
        OpenDevice(options.device.value_or(c10::Device(factory.device_type)),
                   world.local_rank));
    std::vector<int>& ranks = setup.world_ranks;
    if (ranks.empty()) {
      ranks.resize(std::max(world.size, 0));
      std::iota(ranks.begin(), ranks.end(), 0);
    }
    PIPELOOM_ASSIGN_OR_RETURN(setup.store,
                              internal::Meet(world, ranks, options.timeout));
    setup.size = static_cast<int>(ranks.size());
    setup.rank =
        static_cast<int>(std::ranges::find(ranks, world.rank) - ranks.begin());
    PIPELOOM_ASSIGN_OR_RETURN(auto transport, factory.make(setup));
    if (!transport) {
      return absl::InternalError(absl::StrCat("the factory of the transport \"",
                                              factory.name, "\" made nothing"));
    }
    // If this process serves the store, its peers may still be reading it.
    const auto kept = std::make_shared<std::pair<World, decltype(transport)>>(
        world, std::move(transport));
    return std::shared_ptr<Transport>(kept, kept->second.get());
  });
}

absl::StatusOr<c10::Device> DeviceOf(absl::Span<const Stage> stages) {
  std::optional<c10::Device> device;
  for (const Stage& stage : stages) {
    Tensors weights = stage.parameters;
    for (const auto& [name, weight] : stage.tied) weights.push_back(weight);
    for (const at::Tensor& weight : weights) {
      if (!weight.defined()) continue;
      if (device && *device != weight.device()) {
        return absl::InvalidArgumentError(absl::StrFormat(
            "stage %d has a weight on %s, but an earlier one is on %s",
            stage.index, weight.device().str(), device->str()));
      }
      device = weight.device();
    }
  }
  if (device) return *device;
  return absl::InvalidArgumentError(
      "these stages list no weights, so their device must be given");
}

absl::Status LoadPlugin(const std::string& path) {
  Registry& registry = TheRegistry();
  const std::lock_guard lock(registry.plugin_mutex);
  void* library = path.empty() ? nullptr : dlopen(path.c_str(), RTLD_NOW);
  absl::Status status;
  if (library == nullptr) {
    status = absl::NotFoundError(path.empty() ? "no path" : dlerror());
  } else {
    const auto [entry, is_new] = registry.plugins.try_emplace(library);
    if (is_new) entry->second = StartPlugin(library);
    status = entry->second;
  }
  if (status.ok()) return status;
  return {status.code(), absl::StrCat("cannot load the plug-in \"", path,
                                      "\": ", status.message())};
}

}  // namespace pipeloom

#include "pipeloom/executor/transports/c10d.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "executor/src/transports/c10d/c10d_host.h"
#include "executor/src/transports/c10d/c10d_stream.h"
#include "pipeloom/executor/catch.h"

namespace pipeloom {
namespace {

std::vector<int> WorldRanksOf(c10d::Backend& backend) {
  std::vector<int> ranks;
  // Not every backend has options.
  Catching([&] {
    if (const auto options = backend.getBackendOptions()) {
      ranks.assign(options->global_ranks_in_group.begin(),
                   options->global_ranks_in_group.end());
    }
    return absl::OkStatus();
  }).IgnoreError();
  if (std::ssize(ranks) != backend.getSize()) ranks.clear();
  return ranks;
}

}  // namespace

absl::StatusOr<std::shared_ptr<C10dTransport>> MakeC10dTransport(
    c10::intrusive_ptr<c10d::Backend> backend, C10dOptions options) {
  if (!backend) return absl::InvalidArgumentError("the c10d backend is null");
  if (options.world_ranks.empty()) {
    options.world_ranks = WorldRanksOf(*backend);
  } else if (std::ssize(options.world_ranks) != backend->getSize()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("world_ranks lists %d ranks, but the backend has %d",
                        options.world_ranks.size(), backend->getSize()));
  }
  return Catching([&]() -> absl::StatusOr<std::shared_ptr<C10dTransport>> {
    const c10::Device device = options.device;
    if (!device.is_cpu() && backend->getBackendName() == "gloo") {
      return absl::InvalidArgumentError(absl::StrCat(
          "Gloo sends only CPU tensors, not those on ", device.str()));
    }
    if (!device.is_cpu() && !device.has_index()) {
      return absl::InvalidArgumentError(
          absl::StrCat("the device \"", device.str(), "\" needs an index"));
    }
    if (options.new_backend && !options.store)
      return absl::InvalidArgumentError("new_backend needs a store");
    std::unique_ptr<internal::AbortNotices> notices;
    if (options.store) {
      notices = internal::MakeStoreNotices(*options.store, backend->getRank());
    }
    if (device.is_cpu()) {
      return internal::MakeHostTransport(std::move(backend),
                                         std::move(options.world_ranks),
                                         std::move(notices));
    }
    return internal::MakeStreamTransport(std::move(backend), std::move(options),
                                         std::move(notices));
  });
}

}  // namespace pipeloom

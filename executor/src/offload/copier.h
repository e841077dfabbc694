// Runs a Plan's steps for OFFLOAD and RELOAD. The Plan's events order them.

#ifndef PIPELOOM_EXECUTOR_SRC_OFFLOAD_COPIER_H_
#define PIPELOOM_EXECUTOR_SRC_OFFLOAD_COPIER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "executor/src/observers/reporter.h"
#include "executor/src/offload/host_pool.h"
#include "executor/src/offload/stash.h"
#include "executor/src/run/streams.h"

namespace pipeloom::internal {

// Methods may throw what libtorch throws.
class Copier {
 public:
  Copier(Streams& streams, Reporter& reporter, std::optional<int64_t> limit)
      : streams_(streams), reporter_(reporter), limit_(limit) {}

  absl::Status Offload(const Action& action, std::vector<Stash::Moved> moved,
                       std::shared_ptr<bool> is_back);
  void Evict(const Action& offload);
  void Reserve(const Action& reload);
  absl::Status Reload(const Action& action);
  // Leaves its activations, if they were offloaded, to the backward.
  void HandBack(const Action& backward);

  // Drops all that a failed step left.
  void Clear();

 private:
  struct Parcel {
    std::vector<Stash::Moved> moved;
    // For each of those.
    std::vector<std::vector<HostPool::Piece>> pieces;
    int64_t bytes = 0;
    std::shared_ptr<bool> is_back;
  };

  Parcel& ParcelOf(const Action& action) {
    return parcels_.at({action.stage, action.microbatch});
  }
  absl::Status FindRoom(int stage, Parcel& parcel);
  absl::Status Copy(const Action& action, const Parcel& parcel);

  Streams& streams_;
  Reporter& reporter_;
  const std::optional<int64_t> limit_;
  std::optional<HostPool> pool_;
  int64_t on_host_ = 0;
  // By stage and microbatch.
  std::map<std::pair<int, int>, Parcel> parcels_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_OFFLOAD_COPIER_H_

// How the reason for one rank's abort reaches the others.

#ifndef PIPELOOM_EXECUTOR_SRC_TRANSPORTS_ABORT_NOTICES_H_
#define PIPELOOM_EXECUTOR_SRC_TRANSPORTS_ABORT_NOTICES_H_

#include <memory>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace pipeloom::internal {

// Carries the reason for an abort to the peers. No method throws, and none
// blocks for more than a fraction of a second, whatever has become of them.
class AbortNotices {
 public:
  virtual ~AbortNotices() = default;

  // Called at most once, just before the connections close.
  virtual void Publish(const std::string& text) = 0;
  // A notice that has already arrived.
  virtual std::optional<std::string> Peek() = 0;
  // Looks for a notice, now that talking to `peer` (or, if it is negative, to
  // the group) has failed. Called at most once, and not during Publish().
  virtual std::optional<std::string> Fetch(int peer) = 0;
};

// For a link, which hears what its pipeline's ranks publish, and leaves it to
// the pipeline's transport to speak for it. Null if `pipeline` is.
std::shared_ptr<AbortNotices> Overhear(std::shared_ptr<AbortNotices> pipeline);

// Its Fetch() may be called at any time and any number of times, and gives this
// rank's own notice if that was the first. May throw.
std::unique_ptr<AbortNotices> MakeStoreNotices(c10d::Store& store, int rank);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_TRANSPORTS_ABORT_NOTICES_H_

// What the NCCL double's calls act on: communicators, and the kernels that they
// launch. All of it is under the mutex of runtime.h.

#ifndef PIPELOOM_SIM_SRC_NCCL_NCCL_STATE_H_
#define PIPELOOM_SIM_SRC_NCCL_NCCL_STATE_H_

#include <c10/core/ScalarType.h>

#include <atomic>
#include <cstddef>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "sim/src/device/memory.h"
#include "sim/src/device/runtime.h"

namespace pipeloom::sim::internal {

struct Clique;
struct Comm;
struct Meeting;

// One ncclSend, ncclRecv or ncclAllReduce.
struct Call {
  enum class Kind { kSend, kRecv, kAllReduce };

  Kind kind = Kind::kSend;
  Comm* comm = nullptr;
  Actor stream;
  int peer = 0;
  size_t count = 0;
  c10::ScalarType type = c10::kByte;
  // Has no block if the count is 0.
  Range range;
};
std::string ToString(const Call& call);

// A directed edge by its ranks, or kCollectives for what all-reduces use.
using Edge = std::pair<int, int>;
inline constexpr Edge kCollectives = {-1, -1};
Edge EdgeOf(const Call& call);

// One rank's handle. It is never freed, so that a use after its end is seen.
struct Comm {
  enum class State {
    kStarting,
    kReady,
    kLaunching,
    kFinalizing,
    kFinal,
    kGone
  };

  Clique* clique = nullptr;
  int rank = 0;
  int device = 0;
  State state = State::kStarting;
  // Polls that must pass before the call in progress is over.
  int delay = 0;
  absl::Status error;
  // Its kernels never end, as after an error.
  bool stalled = false;
  // The group that waits to be launched.
  std::vector<Call> launching;
  // The thread whose open group uses it.
  std::optional<std::thread::id> grouped_by;
  std::atomic<int> callers = 0;
  // Its kernels that were not done when the last was launched, and that one.
  std::deque<std::shared_ptr<Op>> kernels;
  // The calls that it has launched on each edge.
  std::map<Edge, int64_t> launched;
};

// The communicators of one id.
struct Clique {
  int number = 0;
  // Null for a rank that is yet to join.
  std::vector<Comm*> comms;
  // The k-th calls of an edge, until all have been launched.
  std::map<std::pair<Edge, int64_t>, std::shared_ptr<Meeting>> meetings;
  // The ranks that have begun to connect an edge, and whether each connects the
  // opposite edge in the same group.
  std::map<Edge, std::map<int, bool>> contacts;
};

// Reports a broken rule, and fails the clique.
absl::Status Violate(Shared& shared, Clique* clique, const std::string& text);
// Gives every communicator of the clique `error`, and ends its kernels, so that
// no host waits for ever on a fault that is already known.
void FailClique(Clique& clique, const absl::Status& error);
void CancelKernels(Comm& comm);

// Puts a group of one communicator on its streams, as one kernel.
void Launch(Shared& shared, Comm& comm, const std::vector<Call>& group);

// A call that involves `comm` and that lacks its match, or nothing.
std::optional<std::string> FindLeftover(const Comm& comm);

}  // namespace pipeloom::sim::internal

#endif  // PIPELOOM_SIM_SRC_NCCL_NCCL_STATE_H_

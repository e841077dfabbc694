// How tensors move between the ranks of one group.

#ifndef PIPELOOM_EXECUTOR_TRANSPORT_H_
#define PIPELOOM_EXECUTOR_TRANSPORT_H_

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pipeloom/ir/plan.h"

namespace pipeloom {

// One end of one tensor's move. The tensor is contiguous, not empty, on the
// transport's device, and of any dtype; both ends agree on its size.
struct Transfer {
  enum class Direction { kSend, kRecv };

  Direction direction = Direction::kSend;
  int peer = 0;
  at::Tensor tensor;
};

// Work that a host transport has started.
class Pending {
 public:
  virtual ~Pending() = default;

  // Blocks until the work has finished or the transport is aborted. Called at
  // most once, and not at all after an abort.
  virtual absl::Status Wait() = 0;

  // Whether Wait() is known to return at once. Never blocks.
  virtual bool HasEnded() { return false; }
};

// What a stream transport can open beside itself.
struct TransportFeatures {
  // NewLinkId() and OpenLink().
  bool links = false;
  // OpenHostChannel().
  bool host_channel = false;
};

// There are no tags: the k-th send from a to b meets b's k-th receive from a.
// Nothing need be buffered. A transport is of one of two sorts:
//
//  - A stream transport has a stream(). Its calls enqueue work there, run in
//    issue order and return a null Pending. The caller orders other streams
//    against it with events, and keeps the tensors alive.
//  - A host transport has none. Its calls never wait for the peer's, never
//    queue behind each other, and return a Pending that keeps the tensors
//    alive.
//
// One thread issues work. Health() and Abort() may be called from any other at
// any time. No method throws, and none has a deadline of its own: the
// executor's watchdog ends a wait by calling Abort().
class Transport {
 public:
  virtual ~Transport() = default;

  // For messages, such as "nccl".
  virtual std::string name() const = 0;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual c10::Device device() const = 0;
  virtual std::optional<c10::Stream> stream() const { return std::nullopt; }
  // Each member's rank in the whole job, or nothing if that is not known.
  virtual std::vector<int> world_ranks() const { return {}; }

  // The same for all of this process's transports that were made from one group
  // of the trainer's. Their executors take turns, and are told apart.
  virtual const void* origin() const { return this; }

  // Returns why this transport's work may not overlap that of another on its
  // device, such as a stage's own collectives, or OK if it may.
  virtual absl::Status CheckOverlap() const { return absl::OkStatus(); }

  virtual TransportFeatures features() const { return {}; }

  // A link gets a transport of its own in two moves. Its source makes an id,
  // which the caller hands to its destination, and then both open it. In the
  // result the source is rank 0. It has its own stream, and what waits for the
  // peer is left to its Connect().
  virtual absl::StatusOr<std::string> NewLinkId() { return Lacks("links"); }
  virtual absl::StatusOr<std::shared_ptr<Transport>> OpenLink(
      Link /*link*/, const std::string& /*id*/) {
    return Lacks("links");
  }

  // A host transport among the same ranks, all of which call this.
  virtual absl::StatusOr<std::shared_ptr<Transport>> OpenHostChannel() {
    return Lacks("host channel");
  }

  // While suspended, new work gets no deadline from the library underneath,
  // which would fire before the executor's. Calls nest.
  virtual void SuspendTimeout(bool /*suspended*/) {}

  // Called on each thread of the executor's that will poll the device, so that
  // its polls cannot spoil a graph that the trainer is capturing.
  virtual void AdoptThread() const {}

  // Readies `links`, so that no later call waits for a first contact. Every
  // rank passes the same sorted list, with no transfer under way. May block,
  // and may be called again.
  virtual absl::Status Connect(absl::Span<const Link> /*links*/) {
    return absl::OkStatus();
  }

  // Starts `group` as one operation, whose transfers progress independently.
  virtual absl::StatusOr<std::unique_ptr<Pending>> Post(
      absl::Span<const Transfer> group) = 0;

  // Starts an in-place sum of a contiguous `tensor` over `ranks`, which are
  // ascending and include this one. All of them get the same bits. Unless they
  // are the whole group, the links between them must have been connected.
  virtual absl::StatusOr<std::unique_ptr<Pending>> AllReduce(
      const at::Tensor& tensor, absl::Span<const int> ranks) = 0;

  // For a stream transport: sums each of `tensors` over the whole group, with
  // one launch if it can. Work on other streams may have to wait for every
  // launch.
  virtual absl::Status AllReduceTogether(absl::Span<const at::Tensor> tensors);

  // Returns the first error that the transport knows of, without blocking: an
  // asynchronous one, the reason for its own abort, or that for a peer's.
  virtual absl::Status Health() = 0;

  // Ends all work, wakes every blocked call and fails every later one. Peers
  // are told `reason` where there is a way to. When it returns, the transport
  // no longer touches any tensor that it does not keep alive itself. Calls
  // after the first do nothing.
  virtual void Abort(const absl::Status& reason) = 0;

 private:
  absl::Status Lacks(const char* what) const;
};

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_TRANSPORT_H_

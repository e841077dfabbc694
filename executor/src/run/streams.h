// A rank's streams, the transports that own them, and the events between them.
// On the CPU there are none, and recording and waiting do nothing.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_STREAMS_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_STREAMS_H_

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "executor/src/run/watchdog.h"
#include "pipeloom/executor/tensors.h"
#include "pipeloom/executor/transport.h"
#include "pipeloom/ir/plan.h"

namespace pipeloom::internal {

// 0, 1, ..., one for each rank of `transport`.
std::vector<int> AllRanks(const Transport& transport);

// Waits for `pending`, if there is one, and drops it.
absl::Status Await(std::unique_ptr<Pending>& pending);

// Where a message goes.
struct Route {
  Transport& transport;
  // The other end, as that transport numbers it.
  int peer;
};

class Streams {
 public:
  Streams(Transport& pipeline, Watchdog& watchdog);

  // Takes the caller's current stream as the compute stream, behind all that
  // the last call's has been given.
  void BeginCall();

  void AddLink(Link link, std::shared_ptr<Transport> transport) {
    links_.emplace(link, std::move(transport));
  }
  void AddCopyStream();
  // Numbers the queues as `plan` does.
  void UseQueuesOf(const Plan& plan);
  Route RouteOf(int queue, int peer) const;

  c10::Device device() const { return device_; }
  std::optional<c10::Stream> stream(StreamId id, int queue = 0) const {
    if (id == StreamId::kCopy) return copy_;
    return id == StreamId::kCompute ? compute_ : queues_.at(queue)->stream();
  }
  bool on_host() const { return !scratch_.has_value(); }

  void Record(const PlanStep& step);
  void Wait(const PlanStep& step);
  // Makes `later` wait for all that `earlier` has been given.
  void Order(const std::optional<c10::Stream>& earlier,
             const std::optional<c10::Stream>& later);

  // Starts to sum `tensors` in the order of queue 0, on whichever transport, so
  // that two all-reduces are never at work unordered. Adds to `pending`.
  absl::Status AllReduce(Transport& transport, const Tensors& tensors,
                         absl::Span<const int> ranks,
                         std::vector<std::unique_ptr<Pending>>& pending);

  // The same outside a Plan, in the compute stream's order. Only a host
  // transport is waited for.
  absl::Status AllReduceInOrder(Transport& transport, const Tensors& tensors,
                                absl::Span<const int> ranks);
  // The same, but finished when it returns.
  absl::Status AllReduceNow(Transport& transport, const at::Tensor& tensor,
                            absl::Span<const int> ranks);

  // Blocks the host until the stream is idle, or the executor has failed.
  absl::Status Drain(const std::optional<c10::Stream>& stream);

  // Makes the compute stream wait for all that the queues have been given.
  void JoinQueues();

  // Whether events can tell the time between them.
  bool HasClock();

 private:
  Watchdog& watchdog_;
  const c10::Device device_;
  std::optional<c10::Stream> compute_;
  std::optional<c10::Stream> copy_;
  std::map<Link, std::shared_ptr<Transport>> links_;
  // The first is the pipeline's own.
  std::vector<Transport*> queues_;
  std::vector<c10::Event> events_;
  std::optional<c10::Event> scratch_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_STREAMS_H_

// A rank's two streams and the events between them. On the CPU there are none,
// and recording and waiting do nothing.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_STREAMS_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_STREAMS_H_

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "executor/src/run/watchdog.h"
#include "pipeloom/executor/transport.h"
#include "pipeloom/ir/plan.h"

namespace pipeloom::internal {

// 0, 1, ..., one for each rank of `transport`.
std::vector<int> AllRanks(const Transport& transport);

// Waits for `pending`, if there is one, and drops it.
absl::Status Await(std::unique_ptr<Pending>& pending);

class Streams {
 public:
  Streams(Transport& pipeline, Watchdog& watchdog);

  // Takes the caller's current stream as the compute stream.
  void BeginCall();

  c10::Device device() const { return device_; }
  const std::optional<c10::Stream>& stream(StreamId id) const {
    return streams_[static_cast<int>(id)];
  }
  bool on_host() const { return !stream(StreamId::kComm).has_value(); }

  void Record(StreamId id, int event);
  void Wait(StreamId id, int event);

  // Starts an all-reduce in the comm stream's order, on whichever transport, so
  // that a device never has two communicators at work unordered.
  absl::StatusOr<std::unique_ptr<Pending>> AllReduce(
      Transport& transport, const at::Tensor& tensor,
      absl::Span<const int> ranks);
  // The same outside a Plan, for start-up: in the compute stream's order, and
  // finished when it returns.
  absl::Status AllReduceNow(Transport& transport, const at::Tensor& tensor,
                            absl::Span<const int> ranks);

  // Blocks the host until the stream is idle, or the executor has failed.
  absl::Status Drain(StreamId id);

 private:
  // Makes `later` wait for all that `earlier` has been given.
  void Order(const std::optional<c10::Stream>& earlier,
             const std::optional<c10::Stream>& later);

  Watchdog& watchdog_;
  const c10::Device device_;
  std::optional<c10::Stream> streams_[2];
  std::vector<c10::Event> events_;
  std::optional<c10::Event> scratch_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_STREAMS_H_

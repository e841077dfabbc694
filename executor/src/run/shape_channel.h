// Carries the layouts that announce messages, in the messages' own order.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_SHAPE_CHANNEL_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_SHAPE_CHANNEL_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "executor/src/run/layout.h"
#include "executor/src/run/streams.h"
#include "pipeloom/executor/transport.h"

namespace pipeloom::internal {

// A layout is allocated, copied and moved on the comm stream alone, so it needs
// no event. Methods may throw what libtorch throws.
class ShapeChannel {
 public:
  ShapeChannel(Transport& transport, Streams& streams)
      : transport_(transport), streams_(streams), blocks_(transport.size()) {}

  // Adds to `pending`, and returns what must stay alive until the send is done.
  absl::StatusOr<Tensors> Send(int peer, const Layout& layout,
                               std::vector<std::unique_ptr<Pending>>& pending);

  // Starts to receive a layout, which must be the next thing that `peer` sends.
  // Does nothing if that has started already.
  absl::Status Expect(int peer);
  // On a host transport, whether the expected layout has begun to arrive.
  bool Arriving(int peer) const;
  // Blocks until the next layout is here.
  absl::StatusOr<Layout> Receive(int peer);

  // Drops all receives. The transport must have been aborted.
  void Clear();

 private:
  struct Block {
    at::Tensor words;
    std::unique_ptr<Pending> pending;
  };

  absl::Status Start(int peer, int64_t count);
  absl::StatusOr<at::Tensor> Finish(int peer);

  Transport& transport_;
  Streams& streams_;
  // For each peer, what is being received.
  std::vector<Block> blocks_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_SHAPE_CHANNEL_H_

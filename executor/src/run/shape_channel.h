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

// They go from host to host, if the pipeline is on the CPU or has a host
// channel. Otherwise a layout is allocated, copied and moved on its message's
// queue alone, so it needs no event, and the receiving host waits for that
// queue. On the CPU a small message travels with its layout. Methods may throw
// what libtorch throws.
class ShapeChannel {
 public:
  struct Announced {
    Layout layout;
    // The message itself, if it came along.
    Tensors tensors;
  };

  struct Sent {
    // It must stay alive until the send is done.
    Tensors header;
    // Whether the message went along, and needs no transfer of its own.
    bool carried = false;
  };

  // `hosts` may be null.
  ShapeChannel(int num_ranks, Transport* hosts, Streams& streams)
      : hosts_(hosts), streams_(streams), blocks_(num_ranks) {}

  bool has_host_channel() const { return hosts_ != nullptr; }

  // Adds to `pending`.
  absl::StatusOr<Sent> Send(int peer, int queue, const Layout& layout,
                            const Tensors& tensors,
                            std::vector<std::unique_ptr<Pending>>& pending);

  // Starts to receive a layout, which must be the next thing that `peer` sends.
  // Does nothing if that has started already.
  absl::Status Expect(int peer, int queue = 0);
  // On a host transport, whether the expected layout has begun to arrive.
  bool Arriving(int peer) const;
  // Blocks until the next layout is here.
  absl::StatusOr<Announced> Receive(int peer, int queue);

  // Drops all receives. The transport must have been aborted.
  void Clear();

 private:
  struct Block {
    at::Tensor words;
    std::unique_ptr<Pending> pending;
  };

  Route RouteOf(int peer, int queue) const {
    return hosts_ != nullptr ? Route{*hosts_, peer}
                             : streams_.RouteOf(queue, peer);
  }
  int64_t BlockWords() const;
  // Whether the message fits behind the `words` that encode its layout.
  bool Carries(const Layout& layout, int64_t words) const;
  static absl::Status Start(Route route, int64_t count, Block& block);
  absl::StatusOr<at::Tensor> Finish(Route route, Block& block);

  Transport* const hosts_;
  Streams& streams_;
  // For each peer, what is being received.
  std::vector<Block> blocks_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_SHAPE_CHANNEL_H_

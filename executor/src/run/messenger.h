// Runs the steps of a Plan that move messages, and owns their slots.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_MESSENGER_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_MESSENGER_H_

#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "executor/src/observers/reporter.h"
#include "executor/src/run/layout.h"
#include "executor/src/run/mailbox.h"
#include "executor/src/run/shape_channel.h"
#include "executor/src/run/streams.h"
#include "pipeloom/executor/transport.h"
#include "pipeloom/ir/plan.h"

namespace pipeloom::internal {

// Methods may throw what libtorch throws.
class Messenger {
 public:
  Messenger(Transport& transport, Streams& streams, Watchdog& watchdog,
            Reporter& reporter, const MessageIndex& index, Mailbox& mailbox,
            ShapeChannel& shapes);

  // `layouts` has an entry for each message of the index. A Plan that sends
  // shapes fills it in; any other relies on it.
  void BeginCall(const Plan& plan, std::vector<Layout>& layouts);

  absl::Status Hold(const PlanStep& step);
  absl::Status ExchangeShapes(const PlanStep& step);
  absl::Status Allocate(const PlanStep& step);
  // On the host, a group is one transfer.
  absl::Status TransferGroup(absl::Span<const PlanStep> group);
  // Moves a received message from its slot to the mailbox.
  absl::Status Deliver(const Message& message);
  absl::Status Release(const PlanStep& step);

  // Drops all that a failed step left. The transport must have been aborted.
  void Clear();

 private:
  struct Slot {
    // The hold or allocation that filled it, or null.
    const PlanStep* owner = nullptr;
    Tensors tensors;
    // The shapes as they travel, on the host and on the device.
    Tensors header;
    std::vector<std::unique_ptr<Pending>> pending;
  };

  Layout& LayoutOf(const Action& action) {
    return (*layouts_)[index_(action.message())];
  }
  HookEvent EventFor(HookKind kind, const Action& action,
                     absl::Span<const at::Tensor> tensors) const;
  absl::Status MatchKnownLayout(const Action& send, Tensors& tensors);
  // Posts the messages that `steps` name, as one group.
  absl::Status Post(absl::Span<const PlanStep> steps);
  absl::Status AwaitSlot(Slot& slot);

  Transport& transport_;
  Streams& streams_;
  Watchdog& watchdog_;
  Reporter& reporter_;
  const MessageIndex& index_;
  Mailbox& mailbox_;
  ShapeChannel& shapes_;
  const Plan* plan_ = nullptr;
  std::vector<Layout>* layouts_ = nullptr;
  // A host transport's posts wait for nothing, so there a receive is posted as
  // soon as it has a buffer, which is what lets it overlap compute.
  bool receives_early_ = false;
  std::vector<Slot> slots_;
  std::vector<int> slot_of_message_;
  std::vector<Transfer> transfers_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_MESSENGER_H_

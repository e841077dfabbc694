// Runs the steps of a Plan that move messages, and owns their slots.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_MESSENGER_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_MESSENGER_H_

#include <map>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "executor/src/observers/reporter.h"
#include "executor/src/run/layout.h"
#include "executor/src/run/mailbox.h"
#include "executor/src/run/program.h"
#include "executor/src/run/shape_channel.h"
#include "executor/src/run/streams.h"
#include "pipeloom/executor/transport.h"
#include "pipeloom/ir/plan.h"

namespace pipeloom::internal {

// Methods may throw what libtorch throws.
class Messenger {
 public:
  // `hosts` is an accelerator's host channel, or null.
  Messenger(int rank, Streams& streams, Watchdog& watchdog, Reporter& reporter,
            const MessageIndex& index, Mailbox& mailbox, ShapeChannel& shapes,
            Transport* hosts);

  // Starts on the program's next Plan. If shapes travel, that fills in the
  // program's layouts; otherwise it relies on them.
  void BeginCall(Program& program);

  // After a step that has learnt static shapes. Which gradients it had says
  // nothing of later steps.
  void LearnGradientLayouts();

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
    int queue = 0;
    // The shapes as they travel, on the host and on the device.
    Tensors header;
    // Whether its tensors travel with those.
    bool is_carried = false;
    // Which of its gradients exist, if that goes from host to host.
    at::Tensor presence;
    // Those of a send's tensors, added up, when it was held.
    int64_t versions = 0;
    std::vector<std::unique_ptr<Pending>> pending;
  };

  Layout& LayoutOf(const Action& action) {
    return program_->layouts[index_(action.message())];
  }
  Layout& LargestOf(const Action& receive) {
    const Message message = receive.message();
    return program_->largest[index_.graph().EdgeIndex(message.source,
                                                      message.destination)];
  }
  HookEvent EventFor(HookKind kind, const Action& action, int queue,
                     absl::Span<const at::Tensor> tensors) const;
  // Whether a gradient that does not exist travels as a filler.
  bool HasFillers(const Action& action) const;
  absl::Status PostPresence(const PlanStep& step);
  absl::Status DropFillers(Slot& slot);
  absl::Status MatchKnownLayout(const Action& send, const Labels& labels,
                                Tensors& tensors);
  at::Tensor NewBuffer(const TensorSpec& spec) const;
  absl::Status ExchangeShapesOnHosts(absl::Span<const PlanStep> group);
  void FitBuffers(const PlanStep& receive);
  // Posts the messages that `steps` name, as one group.
  absl::Status Post(absl::Span<const PlanStep> steps);
  absl::Status AwaitSlot(Slot& slot);

  const int rank_;
  Streams& streams_;
  Watchdog& watchdog_;
  Reporter& reporter_;
  const MessageIndex& index_;
  Mailbox& mailbox_;
  ShapeChannel& shapes_;
  Transport* const hosts_;
  const Plan* plan_ = nullptr;
  Program* program_ = nullptr;
  // A host transport's posts wait for nothing, so there a receive is posted as
  // soon as it has a buffer, which is what lets it overlap compute.
  bool receives_early_ = false;
  std::vector<Slot> slots_;
  std::vector<int> slot_of_message_;
  // By message: what has come with its shapes, and has no slot yet.
  std::map<int, Tensors> carried_;
  std::vector<Transfer> transfers_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_MESSENGER_H_

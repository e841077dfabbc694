#include "executor/src/run/messenger.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "executor/src/run/absent_gradients.h"
#include "flight/cause.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

absl::Status CheckSendable(const at::Tensor& tensor, int position,
                           c10::Device device) {
  std::string problem;
  if (tensor.layout() != at::kStrided || tensor.is_nested() ||
      tensor.is_quantized()) {
    problem =
        "it is sparse, nested or quantized, and only dense tensors travel";
  } else if (IsSubclass(tensor)) {
    problem = "it is of a Python subclass of Tensor, which hides its data";
  } else if (tensor.device() != device) {
    problem = absl::StrCat("it is on ", tensor.device().str(),
                           ", and the transport is on ", device.str());
  } else {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("tensor %d cannot be sent: %s", position, problem));
}

absl::Status ShapeChange(const std::string& what) {
  return flight::WithCause(
      absl::InvalidArgumentError(absl::StrCat(
          "shapes are static, but ", what,
          " in the first step; use Shapes::kDynamic, or call "
          "ForgetShapes() on every rank before such a step (in Python, "
          "shapes=\"dynamic\" or forget_shapes())")),
      flight::kWrongSize);
}

}  // namespace

Messenger::Messenger(int rank, Streams& streams, Watchdog& watchdog,
                     Reporter& reporter, const MessageIndex& index,
                     Mailbox& mailbox, ShapeChannel& shapes, Transport* hosts)
    : rank_(rank),
      streams_(streams),
      watchdog_(watchdog),
      reporter_(reporter),
      index_(index),
      mailbox_(mailbox),
      shapes_(shapes),
      hosts_(hosts),
      slot_of_message_(index.size(), kNone) {}

void Messenger::BeginCall(Program& program) {
  plan_ = &program.next_plan();
  program_ = &program;
  program.layouts.resize(index_.size());
  program.largest.resize(index_.graph().num_edges());
  receives_early_ = streams_.on_host() && !plan_->sends_shapes;
  slots_.resize(plan_->ranks[rank_].num_slots);
}

HookEvent Messenger::EventFor(HookKind kind, const Action& action, int queue,
                              absl::Span<const at::Tensor> tensors) const {
  const bool waits = kind == HookKind::kWait;
  return {.kind = kind,
          .action = action,
          .peer = plan_->Peer(action),
          .tensors = tensors,
          .finished = waits && streams_.on_host(),
          .stream = streams_.stream(
              waits ? StreamId::kCompute : StreamId::kComm, queue),
          .queue = queue};
}

bool Messenger::HasFillers(const Action& action) const {
  return (action.kind == ActionKind::kSendBackward ||
          action.kind == ActionKind::kRecvBackward) &&
         !plan_->sends_shapes && !shapes_.has_host_channel();
}

absl::Status Messenger::PostPresence(const PlanStep& step) {
  Slot& slot = slots_[step.index];
  if (!slot.presence.defined() || slot.presence.numel() == 0)
    return absl::OkStatus();
  PIPELOOM_ASSIGN_OR_RETURN(
      slot.pending.emplace_back(),
      hosts_->Post({{IsSend(step.action.kind) ? Transfer::Direction::kSend
                                              : Transfer::Direction::kRecv,
                     plan_->Peer(step.action), slot.presence}}));
  return absl::OkStatus();
}

absl::Status Messenger::DropFillers(Slot& slot) {
  if (!slot.presence.defined()) {
    PIPELOOM_RETURN_IF_ERROR(
        streams_.Drain(streams_.stream(StreamId::kCompute)));
  }
  for (int position = 0; position < slot.tensors.size(); ++position) {
    at::Tensor& tensor = slot.tensors[position];
    if (slot.presence.defined()
            ? slot.presence.const_data_ptr<uint8_t>()[position] == 0
            : tensor.defined() && IsFiller(tensor)) {
      tensor.reset();
    }
  }
  return absl::OkStatus();
}

absl::Status Messenger::MatchKnownLayout(const Action& send,
                                         const Labels& labels,
                                         Tensors& tensors) {
  const Layout& known = LayoutOf(send);
  if (tensors.size() != known.size()) {
    return ShapeChange(absl::StrFormat("the message has %d tensors and had %d",
                                       tensors.size(), known.size()));
  }
  for (int position = 0; position < known.size(); ++position) {
    const TensorSpec& spec = known[position];
    at::Tensor& tensor = tensors[position];
    if (HasFillers(send) && !tensor.defined() && spec.defined())
      tensor = MakeFiller(spec, streams_.device());
    TensorSpec actual = SpecOf(tensor);
    actual.order = spec.order;
    actual.row_mark = spec.row_mark;
    if (!labels.empty()) actual.label = labels[position];
    if (actual != spec) {
      return ShapeChange(absl::StrFormat("tensor %d is %s and was %s", position,
                                         ToString(actual), ToString(spec)));
    }
  }
  return absl::OkStatus();
}

void Messenger::LearnGradientLayouts() {
  for (const PlanStep& step : plan_->ranks[rank_].steps) {
    const ActionKind kind = step.action.kind;
    if (step.kind != StepKind::kTransfer ||
        (kind != ActionKind::kSendBackward &&
         kind != ActionKind::kRecvBackward))
      continue;
    const Message back = step.action.message();
    LayoutOf(step.action) = GradientLayout(program_->layouts[index_(
        {back.destination, back.source, back.microbatch})]);
  }
}

absl::Status Messenger::Hold(const PlanStep& step) {
  Tensors tensors = mailbox_.Take(step.action.message());
  for (int position = 0; position < tensors.size(); ++position) {
    at::Tensor& tensor = tensors[position];
    if (!tensor.defined()) continue;
    // The result of an asynchronous collective turns plain when it is copied.
    if (IsSubclass(tensor)) {
      tensor = tensor.clone().set_requires_grad(tensor.requires_grad());
    }
    PIPELOOM_RETURN_IF_ERROR(
        CheckSendable(tensor, position, streams_.device()));
  }
  const Labels labels =
      std::exchange(mailbox_.labels(step.action.message()), {});
  Slot& slot = slots_[step.index];
  Layout& layout = LayoutOf(step.action);
  if (plan_->sends_shapes || shapes_.has_host_channel()) {
    const RowMarks& marks = mailbox_.row_marks(step.action.message());
    layout.resize(tensors.size());
    for (int position = 0; position < tensors.size(); ++position) {
      layout[position] = SpecOf(tensors[position]);
      layout[position].order = MemoryOrder(tensors[position]);
      if (!labels.empty()) layout[position].label = labels[position];
      if (position < marks.size()) layout[position].row_mark = marks[position];
    }
  } else {
    if (HasFillers(step.action) && hosts_ != nullptr)
      slot.presence = PresenceOf(tensors);
    PIPELOOM_RETURN_IF_ERROR(MatchKnownLayout(step.action, labels, tensors));
  }
  for (int position = 0; position < tensors.size(); ++position) {
    at::Tensor& tensor = tensors[position];
    if (!tensor.defined()) continue;
    if (tensor.requires_grad()) tensor = tensor.detach();
    // These three are flags on a tensor, which its bytes do not show.
    if (tensor.is_conj() || tensor.is_neg() || tensor._is_zerotensor())
      tensor = tensor.clone();
    if (!layout[position].order.empty())
      tensor = tensor.permute(layout[position].order);
    tensor = tensor.contiguous();
  }
  slot.owner = &step;
  slot.versions = VersionsOf(tensors);
  slot.tensors = std::move(tensors);
  slot_of_message_[index_(step.action.message())] = step.index;
  return absl::OkStatus();
}

absl::Status Messenger::ExchangeShapes(const PlanStep& step) {
  const int peer = plan_->Peer(step.action);
  if (IsRecv(step.action.kind)) {
    HookEvent event = EventFor(HookKind::kWait, step.action, step.queue, {});
    event.finished = true;
    return reporter_.Around(event, [&](HookEvent&) -> absl::Status {
      PIPELOOM_ASSIGN_OR_RETURN(ShapeChannel::Announced announced,
                                shapes_.Receive(peer, step.queue));
      LayoutOf(step.action) = std::move(announced.layout);
      if (!announced.tensors.empty())
        carried_[index_(step.action.message())] = std::move(announced.tensors);
      return absl::OkStatus();
    });
  }
  Slot& slot = slots_.at(slot_of_message_[index_(step.action.message())]);
  PIPELOOM_ASSIGN_OR_RETURN(
      ShapeChannel::Sent sent,
      shapes_.Send(peer, step.queue, LayoutOf(step.action), slot.tensors,
                   slot.pending));
  slot.header = std::move(sent.header);
  slot.is_carried = sent.carried;
  return absl::OkStatus();
}

at::Tensor Messenger::NewBuffer(const TensorSpec& spec) const {
  if (!spec.defined()) return {};
  return at::empty(SizesInMemory(spec),
                   at::dtype(spec.dtype).device(streams_.device()));
}

// Shapes that go from host to host come only with their transfer. To overlap
// compute its buffer must exist before that, so it gets the size of the largest
// message that its edge has carried.
absl::Status Messenger::Allocate(const PlanStep& step) {
  Slot& slot = slots_[step.index];
  slot.owner = &step;
  slot_of_message_[index_(step.action.message())] = step.index;
  const auto carried = carried_.extract(index_(step.action.message()));
  slot.is_carried = !carried.empty();
  if (slot.is_carried) {
    slot.tensors = std::move(carried.mapped());
    return absl::OkStatus();
  }
  slot.tensors.clear();
  for (const TensorSpec& spec : shapes_.has_host_channel()
                                    ? LargestOf(step.action)
                                    : LayoutOf(step.action)) {
    slot.tensors.push_back(NewBuffer(spec));
  }
  if (HasFillers(step.action) && hosts_ != nullptr)
    slot.presence = PresenceOf(slot.tensors);
  return receives_early_ ? Post({&step, 1}) : absl::OkStatus();
}

void Messenger::FitBuffers(const PlanStep& receive) {
  const Layout& layout = LayoutOf(receive.action);
  Layout& largest = LargestOf(receive.action);
  Tensors& tensors = slots_[receive.index].tensors;
  tensors.resize(layout.size());
  largest.resize(std::max(largest.size(), layout.size()));
  bool late = false;
  for (int position = 0; position < layout.size(); ++position) {
    const TensorSpec& spec = layout[position];
    const int64_t count = c10::multiply_integers(spec.sizes);
    at::Tensor& tensor = tensors[position];
    if (tensor.defined() && tensor.scalar_type() == spec.dtype &&
        tensor.numel() >= count) {
      tensor.resize_(SizesInMemory(spec));
      continue;
    }
    tensor = NewBuffer(spec);
    if (!spec.defined()) continue;
    late = true;
    if (largest[position].dtype != spec.dtype ||
        c10::multiply_integers(largest[position].sizes) < count) {
      largest[position] = spec;
    }
  }
  // Fresh memory may still be in use by the compute that came before.
  if (late) {
    streams_.Order(streams_.stream(StreamId::kCompute),
                   streams_.stream(StreamId::kComm, receive.queue));
  }
}

// This blocks at most until the peer's host has reached the same group, which
// the Plan's proof allows of paired groups.
absl::Status Messenger::ExchangeShapesOnHosts(
    absl::Span<const PlanStep> group) {
  for (const PlanStep& step : group) {
    if (IsSend(step.action.kind))
      PIPELOOM_RETURN_IF_ERROR(ExchangeShapes(step));
  }
  for (const PlanStep& step : group) {
    if (IsSend(step.action.kind)) continue;
    PIPELOOM_RETURN_IF_ERROR(ExchangeShapes(step));
    FitBuffers(step);
  }
  return absl::OkStatus();
}

absl::Status Messenger::TransferGroup(absl::Span<const PlanStep> group) {
  if (shapes_.has_host_channel())
    PIPELOOM_RETURN_IF_ERROR(ExchangeShapesOnHosts(group));
  const bool posted = receives_early_ && IsRecv(group.front().action.kind);
  return posted ? absl::OkStatus() : Post(group);
}

absl::Status Messenger::Post(absl::Span<const PlanStep> steps) {
  const PlanStep& step = steps.front();
  Slot& slot = slots_[step.index];
  slot.queue = step.queue;
  PIPELOOM_RETURN_IF_ERROR(PostPresence(step));
  const Route route = streams_.RouteOf(step.queue, plan_->Peer(step.action));
  for (const at::Tensor& tensor : slot.tensors) {
    // Both ends leave out what has no bytes.
    if (slot.is_carried || !tensor.defined() || tensor.numel() == 0) continue;
    transfers_.push_back({IsSend(step.action.kind) ? Transfer::Direction::kSend
                                                   : Transfer::Direction::kRecv,
                          route.peer, tensor});
  }
  // The hooks of a group's messages nest around the one call that posts them.
  return reporter_.Around(
      EventFor(HookKind::kMessage, step.action, step.queue, slot.tensors),
      [&](HookEvent&) -> absl::Status {
        if (steps.size() > 1) return Post(steps.subspan(1));
        if (transfers_.empty()) return absl::OkStatus();
        PIPELOOM_ASSIGN_OR_RETURN(slot.pending.emplace_back(),
                                  route.transport.Post(transfers_));
        transfers_.clear();
        return absl::OkStatus();
      });
}

absl::Status Messenger::AwaitSlot(Slot& slot) {
  watchdog_.Reach(slot.owner);
  return reporter_.Around(
      EventFor(HookKind::kWait, slot.owner->action, slot.queue, slot.tensors),
      [&](HookEvent&) -> absl::Status {
        for (std::unique_ptr<Pending>& pending : slot.pending)
          PIPELOOM_RETURN_IF_ERROR(Await(pending));
        slot.pending.clear();
        return absl::OkStatus();
      });
}

absl::Status Messenger::Deliver(const Message& message) {
  const Action receive = Action::Recv(message);
  const int index = slot_of_message_[index_(message)];
  if (index < 0 || index >= slots_.size() || slots_[index].owner == nullptr ||
      slots_[index].owner->action != receive) {
    return absl::FailedPreconditionError(
        absl::StrCat("no slot holds ", ToString(receive)));
  }
  Slot& slot = slots_[index];
  PIPELOOM_RETURN_IF_ERROR(AwaitSlot(slot));
  const Layout& layout = LayoutOf(receive);
  if (HasFillers(receive)) PIPELOOM_RETURN_IF_ERROR(DropFillers(slot));
  RowMarks& marks = mailbox_.row_marks(message);
  marks.clear();
  for (int position = 0; position < layout.size(); ++position) {
    marks.push_back(layout[position].row_mark);
    at::Tensor& tensor = slot.tensors[position];
    if (tensor.defined()) tensor = AsSent(std::move(tensor), layout[position]);
    if (layout[position].requires_grad) tensor.set_requires_grad(true);
    if (layout[position].label.empty()) continue;
    Labels& labels = mailbox_.labels(message);
    labels.resize(layout.size());
    labels[position] = layout[position].label;
  }
  // The compute stream has waited for the transfer, so the consumer may free
  // the memory as soon as it is done with it.
  mailbox_.Put(message, std::exchange(slot.tensors, {}));
  return absl::OkStatus();
}

absl::Status Messenger::Release(const PlanStep& step) {
  Slot& slot = slots_[step.index];
  if (slot.owner != nullptr && IsSend(step.action.kind)) {
    if (VersionsOf(slot.tensors) != slot.versions) {
      return absl::FailedPreconditionError(
          "a tensor was written to while it was being sent; let the stage "
          "return a copy of a buffer that it uses again");
    }
    PIPELOOM_RETURN_IF_ERROR(AwaitSlot(slot));
  }
  slot.presence.reset();
  slot.owner = nullptr;
  slot.tensors.clear();
  slot.header.clear();
  slot.is_carried = false;
  return absl::OkStatus();
}

void Messenger::Clear() {
  slots_.clear();
  carried_.clear();
  transfers_.clear();
}

}  // namespace pipeloom::internal

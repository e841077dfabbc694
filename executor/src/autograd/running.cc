#include "executor/src/autograd/running.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <memory>
#include <utility>

#include "executor/src/autograd/backward_pass.h"

namespace pipeloom {
namespace internal {
namespace {

// Before 2.14 libtorch has a fixed list of kinds, and uses this one only in its
// own tests.
c10::DebugInfoKind RunningKind() { return c10::DebugInfoKind::TEST_INFO_2; }

std::unique_ptr<at::ObserverContext> BeforeNode(
    const at::RecordFunction& /*function*/) {
  const auto node = torch::autograd::get_current_node();
  if (node && typeid(*node) == typeid(torch::autograd::AccumulateGrad))
    Announce(static_cast<torch::autograd::AccumulateGrad&>(*node));
  return nullptr;
}

}  // namespace

Running* Running::Current() {
  return dynamic_cast<Running*>(c10::ThreadLocalDebugInfo::get(RunningKind()));
}

RunningScope::RunningScope(LeafObserver* leaves)
    : guard_(RunningKind(), running_) {
  running_->leaves = leaves;
}

// Asynchronous work may have kept a copy of the thread's state.
RunningScope::~RunningScope() { running_->leaves = nullptr; }

ContextScope::ContextScope(const StageContext& context) {
  if (running_ != nullptr) outer_ = std::exchange(running_->context, &context);
}

ContextScope::~ContextScope() {
  if (running_ != nullptr) running_->context = outer_;
}

LeafWatch::LeafWatch()
    : ScopedCallback(at::RecordScope::BACKWARD_FUNCTION,
                     at::RecordFunctionCallback(&BeforeNode)) {}

}  // namespace internal

const StageContext* CurrentStageContext() {
  const internal::Running* running = internal::Running::Current();
  return running != nullptr ? running->context : nullptr;
}

}  // namespace pipeloom

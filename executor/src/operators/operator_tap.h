// Shows a watch the libtorch operators that this thread calls.

#ifndef PIPELOOM_EXECUTOR_SRC_OPERATORS_OPERATOR_TAP_H_
#define PIPELOOM_EXECUTOR_SRC_OPERATORS_OPERATOR_TAP_H_

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <memory>
#include <optional>
#include <utility>

#include "executor/src/operators/operator_call.h"
#include "executor/src/operators/scoped_callback.h"
#include "pipeloom/executor/catch.h"

namespace pipeloom::internal {

// After each operator it calls `watch.See(call, outputs)`, and leaves out the
// operators inside that one. Where `Watch::LooksInto(call)`, it shows those
// instead. Before any that it might show, it calls `watch.Expect(call)`, if
// there is such a method. Only a thread's innermost tap for each class of watch
// shows any.
template <typename Watch>
class OperatorTap {
 public:
  explicit OperatorTap(Watch& watch)
      : watch_(watch),
        callback_(at::RecordScope::FUNCTION,
                  at::RecordFunctionCallback(&Enter, &Leave)
                      .needsInputs(true)
                      .needsOutputs(true)),
        outer_(std::exchange(Current(), this)) {}
  ~OperatorTap() { Current() = outer_; }

  // While it is off, it shows nothing and costs nothing.
  void Switch(bool is_on) const { callback_.Switch(is_on); }

 private:
  static OperatorTap*& Current() {
    thread_local OperatorTap* current = nullptr;
    return current;
  }

  static std::unique_ptr<at::ObserverContext> Enter(
      const at::RecordFunction& call) {
    OperatorTap* const tap = Current();
    if (tap == nullptr || tap->is_inside_) return nullptr;
    const std::optional<c10::OperatorName> name = call.operator_name();
    std::optional<c10::OperatorHandle> handle =
        name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
    if (!handle) return nullptr;
    auto op = std::make_unique<OperatorCall>(*std::move(handle), call.inputs());
    if constexpr (requires { tap->watch_.Expect(*op); }) {
      const at::RecordFunctionGuard unseen(false);
      const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
      const c10::NoGradGuard no_grad;
      // The operator itself tells of arguments that fit no call.
      IgnoringErrors([&] { tap->watch_.Expect(*op); });
    }
    if (Watch::LooksInto(*op)) return nullptr;
    tap->is_inside_ = true;
    return op;
  }

  static void Leave(const at::RecordFunction& call,
                    at::ObserverContext* context) {
    OperatorTap* const tap = Current();
    if (tap == nullptr || context == nullptr) return;
    tap->is_inside_ = false;
    const at::RecordFunctionGuard unseen(false);
    tap->watch_.See(*static_cast<const OperatorCall*>(context), call.outputs());
  }

  Watch& watch_;
  const ScopedCallback callback_;
  OperatorTap* const outer_;
  bool is_inside_ = false;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_OPERATORS_OPERATOR_TAP_H_

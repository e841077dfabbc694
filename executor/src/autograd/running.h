// What a call is doing, for code that autograd runs on its own threads.

#ifndef PIPELOOM_EXECUTOR_SRC_AUTOGRAD_RUNNING_H_
#define PIPELOOM_EXECUTOR_SRC_AUTOGRAD_RUNNING_H_

#include <c10/util/ThreadLocalDebugInfo.h>

#include <memory>

#include "executor/src/operators/scoped_callback.h"
#include "pipeloom/executor/stage.h"

namespace pipeloom::internal {

class LeafObserver {
 public:
  virtual ~LeafObserver() = default;
  // A backward is about to add to `leaf`'s gradient. `hooked` says that the
  // trainer's code runs after that. It may be called again for the same pass,
  // and on any thread.
  virtual void Reach(const at::Tensor& leaf, bool hooked) noexcept = 0;
};

// Part of libtorch's thread-local state, which follows a backward everywhere.
struct Running : c10::DebugInfoBase {
  // The innermost call's, or null.
  static Running* Current();

  const StageContext* context = nullptr;
  LeafObserver* leaves = nullptr;
};

class RunningScope {
 public:
  explicit RunningScope(LeafObserver* leaves);
  ~RunningScope();

 private:
  std::shared_ptr<Running> running_ = std::make_shared<Running>();
  c10::DebugInfoGuard guard_;
};

// Makes `context` the running call's.
class ContextScope {
 public:
  explicit ContextScope(const StageContext& context);
  ~ContextScope();

 private:
  Running* const running_ = Running::Current();
  const StageContext* outer_ = nullptr;
};

// Shows the running call's observer the leaves of each backward that the
// trainer's code starts, whose graph we never see. It slows every node down.
struct LeafWatch : ScopedCallback {
  LeafWatch();
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_AUTOGRAD_RUNNING_H_

// Lets a trainer watch everything that an executor does.

#ifndef PIPELOOM_EXECUTOR_HOOKS_H_
#define PIPELOOM_EXECUTOR_HOOKS_H_

#include <c10/core/Stream.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "pipeloom/executor/tensors.h"
#include "pipeloom/ir/action.h"
#include "pipeloom/ir/plan.h"

namespace pipeloom {

enum class HookKind : uint8_t {
  // A whole Step() or Evaluate(). The other kinds nest inside it.
  kStep,
  // A compute or sharding action. An overlapped pair appears as its halves.
  kCompute,
  // The posting of a send or a receive.
  kMessage,
  // The start of an all-reduce.
  kCollective,
  // The wait for a message, its shapes or an all-reduce. On a host transport
  // the host blocks here; on a stream transport the compute stream does.
  kWait,
  // An OFFLOAD or a RELOAD.
  kCopy,
};

// Valid only during the call that receives it.
struct HookEvent {
  HookKind kind = HookKind::kStep;
  // The same in a pre hook and its post hook, and unique in one executor.
  uint64_t id = 0;
  // As Executor::step() when the call began.
  int64_t step = 0;
  // False in Evaluate().
  bool training = true;
  // The compute or the message, which gives the stage and the microbatch. It
  // means nothing for kStep, or when `collective` is set.
  Action action;
  const Collective* collective = nullptr;
  // The other end of a message, or kNone.
  int peer = kNone;
  // The tensors, and so the shapes and dtypes, that compute takes (in a pre
  // hook) or gives (in a post hook; the last stage's F ends with the loss), or
  // that a message or an all-reduce carries. Any may be undefined. Those of a
  // receive hold data only after its kWait.
  absl::Span<const at::Tensor> tensors;
  // In a post hook: true if the work has finished, false if it is only
  // enqueued.
  bool finished = false;
  // The stream that the work is on, where an event recorded by a post hook
  // tells when it finishes. Empty on the CPU.
  std::optional<c10::Stream> stream;
  // For a message, or the wait for one: its queue in the Plan.
  int queue = 0;
};

// Runs on the thread that called Step(). An error or an exception fails the
// step. No post hook follows work that failed.
using Hook = std::function<absl::Status(const HookEvent&)>;
// Runs once, on whichever thread saw the failure, before the transport aborts.
using AbortHook = std::function<void(const absl::Status& reason)>;

// Dropping a handle leaves its hook registered. It may outlive the executor.
class HookHandle {
 public:
  HookHandle() = default;
  explicit HookHandle(std::function<void()> remove)
      : remove_(std::move(remove)) {}

  // Safe from any thread, from inside a hook, and more than once. It does not
  // wait for a call that another thread has begun.
  void Remove() const {
    if (remove_) remove_();
  }

 private:
  std::function<void()> remove_;
};

// Hooks run in the order of their registration, which is safe from any thread
// and from inside a hook.
class Hooks {
 public:
  Hooks();
  ~Hooks();

  HookHandle AddPre(Hook hook);
  HookHandle AddPost(Hook hook);
  HookHandle AddAbort(AbortHook hook);

  // The executor's side.
  bool empty() const { return active_->load(std::memory_order_relaxed) == 0; }
  absl::Status RunPre(const HookEvent& event);
  absl::Status RunPost(const HookEvent& event);
  void RunAbort(const absl::Status& reason);

 private:
  template <typename Function>
  class List;

  // The number of pre and post hooks.
  std::shared_ptr<std::atomic<int>> active_;
  std::shared_ptr<List<Hook>> pre_;
  std::shared_ptr<List<Hook>> post_;
  std::shared_ptr<List<AbortHook>> abort_;
};

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_HOOKS_H_

// Wraps each piece of work in its pre and post hooks.

#ifndef PIPELOOM_EXECUTOR_SRC_OBSERVERS_REPORTER_H_
#define PIPELOOM_EXECUTOR_SRC_OBSERVERS_REPORTER_H_

#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "pipeloom/executor/hooks.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {

class Reporter {
 public:
  explicit Reporter(Hooks& hooks) : hooks_(hooks) {}

  void BeginCall(int64_t step, bool training) {
    step_ = step;
    training_ = training;
  }

  // Runs `work(event)`, which may change the event's tensors for the post hook.
  // The caller says in `event.finished` what the post hook is to see.
  template <typename Work>
  absl::Status Around(HookEvent event, Work work) {
    if (hooks_.empty()) return work(event);
    event.id = next_id_++;
    event.step = step_;
    event.training = training_;
    const bool finished = std::exchange(event.finished, false);
    PIPELOOM_RETURN_IF_ERROR(hooks_.RunPre(event));
    PIPELOOM_RETURN_IF_ERROR(work(event));
    event.finished = finished;
    return hooks_.RunPost(event);
  }

 private:
  Hooks& hooks_;
  uint64_t next_id_ = 1;
  int64_t step_ = 0;
  bool training_ = true;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_OBSERVERS_REPORTER_H_

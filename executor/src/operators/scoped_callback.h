// Has libtorch call back around what this thread runs.

#ifndef PIPELOOM_EXECUTOR_SRC_OPERATORS_SCOPED_CALLBACK_H_
#define PIPELOOM_EXECUTOR_SRC_OPERATORS_SCOPED_CALLBACK_H_

#include <ATen/record_function.h>

namespace pipeloom::internal {

class ScopedCallback {
 public:
  ScopedCallback(at::RecordScope scope, at::RecordFunctionCallback callback)
      : handle_(at::addThreadLocalCallback(callback.scopes({scope}))) {}
  ~ScopedCallback() { at::removeCallback(handle_); }
  ScopedCallback(const ScopedCallback&) = delete;
  ScopedCallback& operator=(const ScopedCallback&) = delete;

  void Switch(bool is_on) const {
    is_on ? at::reenableCallback(handle_) : at::disableCallback(handle_);
  }

 private:
  const at::CallbackHandle handle_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_OPERATORS_SCOPED_CALLBACK_H_

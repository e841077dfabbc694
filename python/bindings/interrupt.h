// Lets Ctrl-C end a call that blocks in C++.
//
// Python's handler only sets a flag, which nobody reads while the main thread
// waits for a peer. So a second handler wakes a thread that ends the wait.

#ifndef PIPELOOM_PYTHON_BINDINGS_INTERRUPT_H_
#define PIPELOOM_PYTHON_BINDINGS_INTERRUPT_H_

#include <functional>

namespace pipeloom::python {

// While it exists, SIGINT also calls `abort`, on another thread. Only the main
// thread may make one, without the GIL. One inside another does nothing.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<void()> abort);
  // Waits for a call of `abort` that has begun.
  ~InterruptScope();

  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

 private:
  bool active_ = false;
};

}  // namespace pipeloom::python

#endif  // PIPELOOM_PYTHON_BINDINGS_INTERRUPT_H_

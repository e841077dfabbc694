#include "interrupt.h"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <thread>
#include <utility>

namespace pipeloom::python {
namespace {

// Never destroyed, since its thread never ends.
struct Watcher {
  Watcher() {
    sem_init(&wake, /*pshared=*/0, /*value=*/0);
    std::thread([this] {
      while (true) {
        if (sem_wait(&wake) != 0) continue;
        const std::lock_guard lock(mutex);
        if (interrupted.exchange(false) && abort) abort();
      }
    }).detach();
  }

  const pid_t process = getpid();
  sem_t wake = {};
  std::atomic<bool> interrupted = false;
  std::mutex mutex;
  std::function<void()> abort;
  struct sigaction previous = {};
};

std::atomic<Watcher*> watcher = nullptr;

void OnInterrupt(int number) {
  const int saved_errno = errno;
  Watcher& current = *watcher;
  current.previous.sa_handler(number);
  current.interrupted = true;
  sem_post(&current.wake);
  errno = saved_errno;
}

}  // namespace

InterruptScope::InterruptScope(std::function<void()> abort) {
  struct sigaction action = {};
  sigaction(SIGINT, nullptr, &action);
  // Only a plain handler, as Python's is, can be called from ours.
  if ((action.sa_flags & SA_SIGINFO) != 0 || action.sa_handler == SIG_DFL ||
      action.sa_handler == SIG_IGN || action.sa_handler == OnInterrupt) {
    return;
  }
  // A forked child has the parent's watcher, and not its thread.
  if (watcher == nullptr || watcher.load()->process != getpid())
    watcher = new Watcher;
  Watcher& current = *watcher;
  {
    const std::lock_guard lock(current.mutex);
    current.interrupted = false;
    current.abort = std::move(abort);
    current.previous = action;
  }
  action.sa_handler = OnInterrupt;
  active_ = sigaction(SIGINT, &action, nullptr) == 0;
}

InterruptScope::~InterruptScope() {
  if (!active_) return;
  Watcher& current = *watcher;
  struct sigaction action = {};
  sigaction(SIGINT, nullptr, &action);
  // A stage may have installed a handler of its own meanwhile.
  if (action.sa_handler == OnInterrupt)
    sigaction(SIGINT, &current.previous, nullptr);
  const std::lock_guard lock(current.mutex);
  current.abort = nullptr;
}

}  // namespace pipeloom::python

// What a stream transport needs to abort a library that may block in doing so.

#ifndef PIPELOOM_EXECUTOR_SRC_TRANSPORTS_ABORT_SUPPORT_H_
#define PIPELOOM_EXECUTOR_SRC_TRANSPORTS_ABORT_SUPPORT_H_

#include <ATen/core/Tensor.h>

#include <chrono>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

namespace pipeloom::internal {

// How long an abort holds up its caller.
inline constexpr std::chrono::milliseconds kAbortWait(500);

// The memory that was handed to the library and still exists. Knowing it delays
// no free; only an abort takes hold of it.
class PostedMemory {
 public:
  void Add(const at::Tensor& tensor);
  std::vector<c10::Storage> Hold();

 private:
  std::mutex mutex_;
  std::unordered_map<const void*, c10::weak_intrusive_ptr<c10::StorageImpl>>
      storages_;
  size_t limit_ = 0;
};

// A call that may never return, on a thread of its own.
class Errand {
 public:
  // Makes `device` current for it, if the device still allows that. What `work`
  // throws is dropped.
  Errand(c10::Device device, std::function<void()> work);
  // Waits a few seconds, and then leaves the thread to end by itself.
  ~Errand();

  bool EndsWithin(std::chrono::milliseconds time) const {
    return ended_.wait_for(time) == std::future_status::ready;
  }

 private:
  std::future<void> ended_;
  std::thread thread_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_TRANSPORTS_ABORT_SUPPORT_H_

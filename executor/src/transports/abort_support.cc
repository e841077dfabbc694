#include "executor/src/transports/abort_support.h"

#include <c10/core/DeviceGuard.h>

#include <utility>

#include "pipeloom/executor/catch.h"

namespace pipeloom::internal {

void PostedMemory::Add(const at::Tensor& tensor) {
  const std::lock_guard lock(mutex_);
  if (storages_.size() >= limit_) {
    std::erase_if(storages_, [](auto& s) { return s.second.expired(); });
    limit_ = 2 * storages_.size() + 32;
  }
  const c10::Storage& storage = tensor.storage();
  storages_.try_emplace(storage.unsafeGetStorageImpl(),
                        storage.getWeakStorageImpl());
}

std::vector<c10::Storage> PostedMemory::Hold() {
  const std::lock_guard lock(mutex_);
  std::vector<c10::Storage> held;
  for (const auto& [key, weak] : storages_) {
    if (auto storage = weak.lock()) held.emplace_back(std::move(storage));
  }
  return held;
}

Errand::Errand(c10::Device device, std::function<void()> work) {
  std::promise<void> ended;
  ended_ = ended.get_future();
  thread_ = std::thread(
      [device, work = std::move(work), ended = std::move(ended)]() mutable {
        {
          c10::OptionalDeviceGuard guard;
          IgnoringErrors([&] { guard.reset_device(device); });
          IgnoringErrors(std::exchange(work, nullptr));
        }
        ended.set_value();
      });
}

Errand::~Errand() {
  EndsWithin(std::chrono::seconds(5)) ? thread_.join() : thread_.detach();
}

}  // namespace pipeloom::internal

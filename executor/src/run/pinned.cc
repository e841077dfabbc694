#include "executor/src/run/pinned.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <atomic>

#include "pipeloom/executor/catch.h"

namespace pipeloom::internal {

// libtorch records an event when it frees such memory. After a kernel's failed
// assertion that throws, inside a destructor, and so ends the process.
at::Tensor EmptyPinned(int64_t size, c10::ScalarType type) {
  // A process pins memory for one kind of device.
  static std::atomic<c10::DeleterFnPtr> allocators_own = nullptr;
  const at::Tensor tensor =
      at::empty({size}, at::dtype(type).pinned_memory(true));
  c10::DataPtr& data = tensor.storage().mutable_data_ptr();
  if (data.get_context() == nullptr) return tensor;
  allocators_own = data.get_deleter();
  TORCH_INTERNAL_ASSERT(
      data.compare_exchange_deleter(data.get_deleter(), [](void* block) {
        IgnoringErrors([&] { allocators_own.load()(block); });
      }));
  return tensor;
}

at::Tensor FromHost(absl::Span<const double> numbers, c10::Device device) {
  const at::Tensor here = device.is_cpu()
                              ? at::empty({std::ssize(numbers)}, at::kDouble)
                              : EmptyPinned(std::ssize(numbers), at::kDouble);
  std::ranges::copy(numbers, here.mutable_data_ptr<double>());
  return here.to(device, /*non_blocking=*/true);
}

at::Tensor NumberOn(c10::Device device, const at::Tensor& number) {
  const at::TensorOptions float64 = at::dtype(at::kDouble).device(device);
  return number.is_cpu() ? at::full({}, number.item<double>(), float64)
                         : number.detach().reshape({}).to(float64, false, true);
}

}  // namespace pipeloom::internal

#include "executor/src/loss/widening.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include <algorithm>

#include "executor/src/gradients/account.h"

namespace pipeloom::internal {
namespace {

thread_local bool is_on = false;

c10::DeviceType DeviceOf(const Tensors& outputs) {
  const auto first = std::ranges::find_if(outputs, &at::Tensor::defined);
  return first != outputs.end() ? first->device().type() : at::kCPU;
}

bool HasSixteenBits(const at::Tensor& tensor) {
  return tensor.defined() && IsShort(tensor.scalar_type());
}

}  // namespace

Widening::Widening(const Tensors& outputs, bool has_weights)
    : device_(DeviceOf(outputs)),
      was_enabled_(at::autocast::is_autocast_enabled(device_)),
      earlier_type_(at::autocast::get_autocast_dtype(device_)) {
  at::autocast::set_autocast_dtype(device_, at::kFloat);
  at::autocast::set_autocast_enabled(device_, was_enabled_ || has_weights);
  is_on = true;
}

Widening::~Widening() {
  is_on = false;
  at::autocast::set_autocast_enabled(device_, was_enabled_);
  at::autocast::set_autocast_dtype(device_, earlier_type_);
}

bool Widening::IsOfUse(const Tensors& outputs) {
  return at::autocast::is_autocast_enabled(DeviceOf(outputs)) ||
         std::ranges::any_of(outputs, HasSixteenBits);
}

bool Widening::IsOn() { return is_on; }

at::Tensor Widening::Of(const at::Tensor& tensor) {
  return HasSixteenBits(tensor) ? tensor.to(at::kFloat) : tensor;
}

}  // namespace pipeloom::internal

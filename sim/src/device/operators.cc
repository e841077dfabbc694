// The simulated accelerator's operators. All but a few run the CPU's kernel on
// the device's memory, after declaring what they read and write.

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/resize_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "sim/src/device/device.h"
#include "sim/src/device/memory.h"

namespace pipeloom::sim::internal {
namespace {

constexpr c10::DispatchKeySet kSimKeys(c10::DispatchKey::PrivateUse1);
constexpr c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU);

bool OnDevice(const at::Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == kSim;
}

// The bytes from a tensor's first element to the end of its last.
size_t Extent(const at::Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                          tensor.itemsize());
}

// A CPU tensor on the same memory. A kernel that grows it moves it away.
at::Tensor HostView(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(),
                   c10::DataPtr(storage.mutable_data(), c10::kCPU),
                   c10::GetCPUAllocator(), /*resizable=*/true),
      kCpuKeys, tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(
      tensor.sizes(), tensor.strides(), tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

struct Operand {
  at::Tensor tensor;
  Use use = Use::kRead;
};

// Issues an operator on the current stream, and returns once the host may touch
// its operands.
void Launch(const std::string& name, c10::Device device,
            c10::ArrayRef<Operand> operands, bool takes_time = true) {
  const Actor stream = ToActor(CurrentStream(device));
  Device& state = Devices()[stream.device];
  Lock lock = Acquire();
  MaybeDrain(lock, state);
  const auto op =
      Issue(stream,
            {.what = name,
             .duration = takes_time ? state.shared->options.operator_time : 0});
  std::vector<std::shared_ptr<Op>> first;
  for (const auto& [tensor, use] : operands) {
    if (tensor.numel() == 0) continue;
    const Range range = Find(tensor.const_data_ptr(), Extent(tensor));
    TORCH_CHECK(range.block, name, " was given memory that is not allocated");
    for (auto& task : Declare(op, range, use)) first.push_back(std::move(task));
  }
  for (const auto& task : first) AwaitData(lock, task);
  Advance(state);
}

void HostWait(c10::Device device) { CurrentStream(device).synchronize(); }

// Whether the host must see an operator's result, as it would on CUDA.
bool HostNeedsResult(const c10::OperatorHandle& op) {
  // Indexing waits only for a mask, and has called nonzero for that already.
  return op.hasTag(at::Tag::data_dependent_output) ||
         (op.hasTag(at::Tag::dynamic_output_shape) &&
          op.schema().name() != "aten::index");
}

// Replaces each tensor in `value`, which may be a list, by `map` of it.
template <typename Map>
void MapTensors(c10::IValue& value, const Map& map) {
  if (value.isTensor()) {
    value = map(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    const c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      const c10::IValue& item = list.get(i);
      if (item.isTensor()) list.set(i, map(item.toTensor()));
    }
    value = list;
  }
}

// One call of a CPU kernel on behalf of the device.
class HostCall {
 public:
  explicit HostCall(const c10::OperatorHandle& op)
      : op_(op), name_(op.schema().name()) {}

  void Run(torch::jit::Stack& stack) {
    const auto& arguments = op_.schema().arguments();
    c10::IValue* values = stack.data() + stack.size() - arguments.size();
    for (size_t i = 0; i < arguments.size(); ++i) {
      const c10::AliasInfo* alias = arguments[i].alias_info();
      const Use use = alias && alias->isWrite() ? Use::kWrite : Use::kRead;
      MapTensors(values[i], [&](auto& tensor) { return ToHost(tensor, use); });
      if (values[i].isDevice() && values[i].toDevice().type() == kSim) {
        if (!device_) device_ = values[i].toDevice();
        values[i] = c10::Device(c10::kCPU);
      }
    }
    const c10::Device device =
        CurrentStream(device_.value_or(c10::Device(kSim))).device();
    device_ = device;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].name() != "generator") continue;
      values[i] = HostGenerator(values[i].isGenerator()
                                    ? values[i].toGenerator()
                                    : DefaultGenerator(device.index()));
    }

    Launch(name_, device, operands_);
    if (HostNeedsResult(op_)) HostWait(device);
    {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      op_.redispatchBoxed(kCpuKeys, &stack);
    }
    for (size_t i = 0; i < operands_.size(); ++i) {
      if (operands_[i].use == Use::kWrite)
        Adopt(operands_[i].tensor, views_[i]);
    }
    for (size_t i = stack.size() - op_.schema().returns().size();
         i < stack.size(); ++i) {
      MapTensors(stack[i], [&](auto& tensor) { return ToDevice(tensor); });
    }
  }

 private:
  at::Tensor ToHost(const at::Tensor& tensor, Use use) {
    if (!OnDevice(tensor)) {
      // As on CUDA, only numbers and indices may stay on the CPU.
      TORCH_CHECK(
          !tensor.defined() || tensor.dim() == 0 || name_ == "aten::index" ||
              name_ == "aten::_index_put_impl_",
          name_, " was given tensors on both sim and ", tensor.device());
      return tensor;
    }
    if (!device_) device_ = tensor.device();
    TORCH_CHECK(tensor.device() == *device_, name_,
                " was given tensors on both ", *device_, " and ",
                tensor.device());
    at::Tensor view;
    for (size_t i = 0; i < operands_.size(); ++i) {
      if (operands_[i].tensor.is_same(tensor)) view = views_[i];
    }
    operands_.push_back({tensor, use});
    return views_.emplace_back(view.defined() ? view : HostView(tensor));
  }

  // Follows an output that the kernel has reshaped or moved.
  void Adopt(const at::Tensor& tensor, const at::Tensor& view) {
    if (view.storage().data() == tensor.storage().data()) {
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
          view.sizes(), view.strides(), view.storage_offset());
      return;
    }
    const size_t bytes = view.storage().nbytes();
    if (bytes > tensor.storage().nbytes()) {
      ResizeStorage(tensor.storage(), bytes);
    }
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
        view.sizes(), view.strides(), view.storage_offset());
    Fill(tensor, view);
  }

  at::Tensor ToDevice(const at::Tensor& result) {
    if (!result.defined()) return result;
    for (size_t i = 0; i < views_.size(); ++i) {
      if (views_[i].is_same(result)) return operands_[i].tensor;
    }
    const c10::DeviceGuard guard(*device_);
    at::Tensor tensor = at::detail::empty_strided_generic(
        result.sizes(), result.strides(), DeviceAllocator(), kSimKeys,
        result.scalar_type());
    tensor._set_conj(result.is_conj());
    Fill(tensor, result);
    return tensor;
  }

  void Fill(const at::Tensor& tensor, const at::Tensor& result) {
    if (tensor.numel() == 0) return;
    Launch(name_, *device_, {{tensor, Use::kWrite}}, /*takes_time=*/false);
    std::memcpy(tensor.data_ptr(), result.const_data_ptr(), Extent(result));
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  std::optional<c10::Device> device_;
  std::vector<Operand> operands_;
  std::vector<at::Tensor> views_;
};

void RunOnHost(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  HostCall(op).Run(*stack);
}

// For operators that touch no data, whose CPU kernels suit any strided tensor.
void RunOnMetadata(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::IValue& self = *(stack->end() - op.schema().arguments().size());
  const c10::DeviceGuard guard(self.toTensor().device());
  op.redispatchBoxed(kCpuKeys, stack);
}

at::Tensor Empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/,
                 std::optional<c10::Device> device,
                 std::optional<bool> /*pinned*/,
                 std::optional<c10::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, DeviceAllocator(), kSimKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor EmptyStrided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                        std::optional<at::ScalarType> dtype,
                        std::optional<at::Layout> /*layout*/,
                        std::optional<c10::Device> device,
                        std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, DeviceAllocator(),
                                           kSimKeys,
                                           c10::dtype_or_default(dtype));
}

const at::Tensor& Resize(const at::Tensor& self, c10::IntArrayRef sizes,
                         std::optional<c10::MemoryFormat> format) {
  at::detail::check_size_nonnegative(sizes);
  const size_t bytes = at::detail::computeStorageNbytesContiguous(
      sizes, self.itemsize(), self.storage_offset());
  if (self.sizes() != sizes && bytes > self.storage().nbytes()) {
    ResizeStorage(self.storage(), bytes);
  }
  return at::native::resize_(self, sizes, format);
}

at::Tensor& Clear(at::Tensor& self) {
  return self.set_(at::empty({0}, self.options()));
}

// A copy to or from pinned memory, which happens only when the stream gets to
// it.
class PinnedCopy final : public Task {
 public:
  PinnedCopy(Range on_device, const at::Tensor& pinned, Use use)
      : on_device_(std::move(on_device)),
        storage_(pinned.storage()),
        pinned_(pinned.data_ptr()),
        use_(use) {}

  Outcome Run(Op& /*op*/) override {
    use_ == Use::kRead
        ? std::memcpy(pinned_, on_device_.data(), on_device_.size)
        : std::memcpy(on_device_.data(), pinned_, on_device_.size);
    return Outcome::kDone;
  }

 private:
  Range on_device_;
  c10::Storage storage_;
  void* pinned_;
  Use use_;
};

// Whether the bytes of the one are those of the other.
bool AreAlike(const at::Tensor& a, const at::Tensor& b) {
  return a.is_contiguous() && b.is_contiguous() && a.dtype() == b.dtype() &&
         a.sizes() == b.sizes() && !a.is_conj() && !a.is_neg();
}

// `use` is that of the device's memory.
void StartPinnedCopy(const at::Tensor& on_device, const at::Tensor& pinned,
                     Use use) {
  const Actor stream = ToActor(CurrentStream(on_device.device()));
  Device& device = Devices()[stream.device];
  const Lock lock = Acquire();
  const Range range = Find(on_device.const_data_ptr(), on_device.nbytes());
  TORCH_CHECK(range.block, "a copy was given memory that is not allocated");
  Declare(
      Issue(stream, {.what = use == Use::kRead ? "a copy to the host"
                                               : "a copy from the host",
                     .task = std::make_unique<PinnedCopy>(range, pinned, use)}),
      range, use);
  Advance(device);
}

// Waits where CUDA would: for any copy to or from the host but an asynchronous
// one, and a copy to the host can be that only if its memory is pinned.
at::Tensor& Copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.is_same(from) || to.numel() == 0) return to;
  const std::string name = "aten::copy_";
  if (from._is_zerotensor()) return to.zero_();
  if (from.device() == to.device()) {
    Launch(name, to.device(), {{from, Use::kRead}, {to, Use::kWrite}});
  } else if (to.is_cpu() && non_blocking && to.is_contiguous() &&
             IsPinned(to.const_data_ptr())) {
    StartPinnedCopy(
        AreAlike(from, to)
            ? from
            : at::empty(to.sizes(), from.options().dtype(to.dtype()))
                  .copy_(from),
        to, Use::kRead);
    return to;
  } else if (from.is_cpu() && non_blocking && AreAlike(from, to) &&
             IsPinned(from.const_data_ptr())) {
    StartPinnedCopy(to, from, Use::kWrite);
    return to;
  } else {
    if (OnDevice(from)) {
      Launch(name, from.device(), {{from, Use::kRead}});
      HostWait(from.device());
    }
    if (OnDevice(to)) Launch(name, to.device(), {{to, Use::kWrite}});
    if (from.is_cpu() && !non_blocking) HostWait(to.device());
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  (OnDevice(to) ? HostView(to) : to)
      .copy_(OnDevice(from) ? HostView(from) : from);
  return to;
}

// The CPU's kernel takes no generator, and would draw from the CPU's.
std::tuple<at::Tensor, at::Tensor> Dropout(const at::Tensor& input, double p,
                                           std::optional<bool> train) {
  if (!train.value_or(true)) {
    return {input.clone(), at::ones_like(input, at::kBool)};
  }
  const at::Tensor mask = at::empty_like(input).bernoulli_(1 - p);
  return {input.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)), mask.to(at::kBool)};
}

void RecordStream(at::Tensor& self, c10::Stream stream) {
  c10::impl::VirtualGuardImpl(kSim).recordDataPtrOnStream(
      self.storage().data_ptr(), stream);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&RunOnHost>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", &Empty);
  library.impl("empty_strided", &EmptyStrided);
  library.impl("resize_", &Resize);
  library.impl("set_", &Clear);
  library.impl("copy_", &Copy);
  library.impl("native_dropout", &Dropout);
  library.impl("record_stream", &RecordStream);
  for (const char* name :
       {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real",
        "view_as_complex", "is_set_to", "set_.source_Tensor",
        "set_.source_Storage", "set_.source_Storage_storage_offset"}) {
    library.impl(name,
                 torch::CppFunction::makeFromBoxedFunction<&RunOnMetadata>());
  }
  // Their default kernels would throw, or round otherwise than the CPU's.
  for (const char* name : {"convolution", "convolution_backward",
                           "native_layer_norm", "native_group_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&RunOnHost>());
  }
}

}  // namespace pipeloom::sim::internal

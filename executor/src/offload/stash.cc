#include "executor/src/offload/stash.h"

#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <algorithm>
#include <utility>

#include "executor/src/autograd/saved_variables.h"
#include "executor/src/run/layout.h"
#include "pipeloom/executor/catch.h"

namespace pipeloom::internal {
namespace {

class ShellHooks final : public torch::autograd::SavedVariableHooks {
 public:
  ShellHooks(at::Tensor shell, std::shared_ptr<bool> is_back)
      : shell_(std::move(shell)),
        version_(shell_._version()),
        is_back_(std::move(is_back)) {}

  void call_pack_hook(const at::Tensor& /*tensor*/) override {}

  // Autograd checks no version behind hooks.
  at::Tensor call_unpack_hook() override {
    TORCH_CHECK(*is_back_,
                "the backward reached a tensor that another stage or "
                "microbatch has offloaded");
    TORCH_CHECK(shell_._version() == version_, "an offloaded ",
                ToString(SpecOf(shell_)),
                ", which the backward needs, has been modified by an inplace "
                "operation");
    return shell_;
  }

 private:
  const at::Tensor shell_;
  const int64_t version_;
  const std::shared_ptr<bool> is_back_;
};

}  // namespace

bool Stash::IsActivation(const at::Tensor& tensor) const {
  return tensor.defined() && tensor.device() == device_ &&
         !IsSubclass(tensor) && tensor.layout() == at::kStrided &&
         !tensor.is_nested() && !tensor.is_quantized() &&
         !tensor._is_zerotensor() && tensor.has_storage() &&
         tensor.storage().nbytes() > 0;
}

at::Tensor Stash::ShellOf(const at::Tensor& tensor) {
  const auto [place, is_new] =
      places_.emplace(tensor.storage().unsafeGetStorageImpl(), shells_.size());
  if (is_new) shells_.emplace_back();
  return shells_[place->second].emplace_back(tensor.tensor_data());
}

void Stash::Add(at::Tensor& tensor) {
  if (IsActivation(tensor))
    tensor = ShellOf(tensor).set_requires_grad(tensor.requires_grad());
}

void Stash::AddSavedBy(const Tape& tape) {
  const auto add = [&](torch::autograd::SavedVariable& saved,
                       torch::autograd::Node& owner) {
    if (saved.has_hooks()) return;
    at::Tensor tensor;
    // What cannot be unpacked is for the backward to report, if it needs that.
    IgnoringErrors([&] { tensor = saved.unpack(owner.getptr()); });
    if (!IsActivation(tensor)) return;
    const at::Tensor base =
        tensor.is_view() ? at::Tensor(tensor._base()) : tensor;
    if ((base.requires_grad() && base.is_leaf()) || account_.IsListed(base))
      return;
    saved.register_hooks(
        std::make_unique<ShellHooks>(ShellOf(tensor), is_back_));
  };
  tape.ForEachNode(
      [&](torch::autograd::Node& node) { ForEachSaved(node, add); });
}

std::vector<Stash::Moved> Stash::Take(
    const std::vector<WeakStorage>& boundary) {
  std::vector<Moved> moved;
  for (const Tensors& shells : std::exchange(shells_, {})) {
    c10::Storage from = shells[0].storage();
    if (from.use_count() > shells.size() + 1 &&
        std::ranges::count(boundary, from.unsafeGetStorageImpl(),
                           &WeakStorage::_unsafe_get_target) == 0)
      continue;
    c10::Storage to(c10::Storage::use_byte_size_t(), from.nbytes(),
                    c10::DataPtr(nullptr, device_));
    for (const at::Tensor& shell : shells)
      shell.unsafeGetTensorImpl()->set_storage_keep_dtype(to);
    moved.push_back({std::move(from), std::move(to)});
  }
  places_.clear();
  return moved;
}

}  // namespace pipeloom::internal

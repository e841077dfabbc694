// What a watch knows of each tensor, without keeping any alive.

#ifndef PIPELOOM_EXECUTOR_SRC_OPERATORS_BY_TENSOR_H_
#define PIPELOOM_EXECUTOR_SRC_OPERATORS_BY_TENSOR_H_

#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace pipeloom::internal {

// It keeps the tensor's address from being used again.
using WeakTensor =
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

template <typename Facts>
class ByTensor {
 public:
  const Facts* Find(const at::Tensor& tensor) const {
    const auto found = entries_.find(tensor.unsafeGetTensorImpl());
    return found == entries_.end() ? nullptr : &found->second.second;
  }

  void Set(const WeakTensor& tensor, Facts facts) {
    entries_.insert_or_assign(tensor._unsafe_get_target(),
                              std::pair(tensor, std::move(facts)));
  }
  void Set(const at::Tensor& tensor, Facts facts) {
    Set(WeakTensor(tensor.getIntrusivePtr()), std::move(facts));
  }
  void Erase(const at::Tensor& tensor) {
    entries_.erase(tensor.unsafeGetTensorImpl());
  }

  // The live tensors for which `holds(facts)`.
  template <typename Holds>
  std::vector<WeakTensor> Where(Holds holds) const {
    std::vector<WeakTensor> found;
    for (const auto& [address, entry] : entries_) {
      if (!entry.first.expired() && holds(entry.second))
        found.push_back(entry.first);
    }
    return found;
  }

 private:
  absl::flat_hash_map<const void*, std::pair<WeakTensor, Facts>> entries_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_OPERATORS_BY_TENSOR_H_

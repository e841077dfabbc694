// Takes over the memory of what one forward has saved.
//
// Each saved tensor becomes a shell: its sizes and its version counter, on a
// storage that only this graph has. Emptying and refilling that storage changes
// nothing for whoever else holds the old one. This happens at the OFFLOAD, and
// not through hooks around the forward, which C++ cannot set and which would
// hide the loss's graph.

#ifndef PIPELOOM_EXECUTOR_SRC_OFFLOAD_STASH_H_
#define PIPELOOM_EXECUTOR_SRC_OFFLOAD_STASH_H_

#include <c10/core/Storage.h>

#include <map>
#include <memory>
#include <vector>

#include "executor/src/gradients/account.h"
#include "pipeloom/executor/tape.h"

namespace pipeloom::internal {

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// Methods may throw what libtorch throws.
class Stash {
 public:
  // Some memory, and the empty storage that the shells now have in its place.
  struct Moved {
    c10::Storage from;
    c10::Storage to;
  };

  Stash(c10::Device device, const Account& account)
      : device_(device), account_(account) {}

  void AddSavedBy(const Tape& tape);
  // Replaces `tensor` with its shell.
  void Add(at::Tensor& tensor);

  // Takes each storage once, if nothing else keeps it alive or it is among the
  // `boundary`, which others keep only for a while.
  std::vector<Moved> Take(const std::vector<WeakStorage>& boundary);

  // Until this is set, a backward that comes to a shell throws.
  const std::shared_ptr<bool>& is_back() const { return is_back_; }

 private:
  bool IsActivation(const at::Tensor& tensor) const;
  at::Tensor ShellOf(const at::Tensor& tensor);

  const c10::Device device_;
  const Account& account_;
  // In the order in which their storages were met.
  std::vector<Tensors> shells_;
  std::map<const c10::StorageImpl*, size_t> places_;
  const std::shared_ptr<bool> is_back_ = std::make_shared<bool>(false);
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_OFFLOAD_STASH_H_

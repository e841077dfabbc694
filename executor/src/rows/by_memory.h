// What a watch knows of each piece of memory. It knows a tensor by that, as
// `data` and a tape's aliases are made by no operator.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_BY_MEMORY_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_BY_MEMORY_H_

#include <c10/core/StorageImpl.h>

#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {

template <typename Facts>
class ByMemory {
 public:
  // It must have plain memory.
  Facts& operator[](const at::Tensor& tensor) {
    return (*this)[tensor.storage()];
  }
  Facts& operator[](const c10::Storage& storage) {
    return entries_
        .try_emplace(storage.unsafeGetStorageImpl(),
                     Entry{storage.getWeakStorageImpl()})
        .first->second.facts;
  }

  // Unless it has some.
  void Add(const c10::Storage& storage, Facts facts) {
    entries_.try_emplace(storage.unsafeGetStorageImpl(),
                         Entry{storage.getWeakStorageImpl(), std::move(facts)});
  }

  const Facts* Find(const at::Tensor& tensor) const {
    return HasPlainMemory(tensor) ? Find(tensor.storage()) : nullptr;
  }
  const Facts* Find(const c10::Storage& storage) const {
    const auto found = entries_.find(storage.unsafeGetStorageImpl());
    return found == entries_.end() ? nullptr : &found->second.facts;
  }

  void Erase(const at::Tensor& tensor) {
    if (HasPlainMemory(tensor))
      entries_.erase(tensor.storage().unsafeGetStorageImpl());
  }

  // The live memory for which `holds(facts)`.
  template <typename Holds>
  std::vector<c10::Storage> Where(Holds holds) const {
    std::vector<c10::Storage> found;
    for (const auto& [address, entry] : entries_) {
      if (auto live = entry.storage.lock(); live && holds(entry.facts))
        found.emplace_back(std::move(live));
    }
    return found;
  }

  // Keeps the live memory for which `keep(facts)` holds. It may edit them.
  template <typename Keep>
  void Filter(Keep keep) {
    absl::erase_if(entries_, [&](auto& entry) {
      return entry.second.storage.expired() || !keep(entry.second.facts);
    });
  }

 private:
  struct Entry {
    // It keeps the address from being used again.
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    Facts facts;
  };

  absl::flat_hash_map<const c10::StorageImpl*, Entry> entries_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_BY_MEMORY_H_

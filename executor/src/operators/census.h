// Notices when a stage calls a kind of operator that it never has.

#ifndef PIPELOOM_EXECUTOR_SRC_OPERATORS_CENSUS_H_
#define PIPELOOM_EXECUTOR_SRC_OPERATORS_CENSUS_H_

#include <cstddef>

#include "absl/container/flat_hash_set.h"
#include "executor/src/operators/scoped_callback.h"

namespace pipeloom::internal {

class Census {
 public:
  // While it lasts, this thread's operators count. That takes only their names,
  // and so costs far less than an OperatorTap.
  class Scope {
   public:
    explicit Scope(Census& census);
    ~Scope();

   private:
    const ScopedCallback callback_;
    Census* const outer_;
  };

  size_t kinds() const { return names_.size(); }

 private:
  absl::flat_hash_set<size_t> names_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_OPERATORS_CENSUS_H_

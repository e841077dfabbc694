// Finds a weight that a model shares between two stages, and that nobody tied.

#ifndef PIPELOOM_EXECUTOR_SRC_AGREEMENT_FORGOTTEN_TIES_H_
#define PIPELOOM_EXECUTOR_SRC_AGREEMENT_FORGOTTEN_TIES_H_

#include <cstddef>
#include <map>
#include <string>

#include "absl/status/status.h"
#include "executor/src/gradients/account.h"
#include "executor/src/run/streams.h"
#include "pipeloom/executor/transport.h"

namespace pipeloom::internal {

// Both methods give a FailedPrecondition.
class ForgottenTies {
 public:
  // Every rank calls it after a weight's first backward, before it is updated,
  // and gets the same result. It waits for the device.
  absl::Status Check(const Account& account, Transport& pipeline,
                     Streams& streams);
  // In any other step. A leaf that no stage lists may be this rank's stale
  // copy of another's weight. It waits only if there are more such than ever.
  absl::Status CheckLateLeaves(const Account& account);

 private:
  // By the values that they have had in a Check(): the listed weights' names.
  std::map<std::string, std::string> names_;
  size_t most_unlisted_ = 0;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_AGREEMENT_FORGOTTEN_TIES_H_

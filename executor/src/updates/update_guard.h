// Refuses an update, between steps, that takes one rank's gradients for the
// whole model's.

#ifndef PIPELOOM_EXECUTOR_SRC_UPDATES_UPDATE_GUARD_H_
#define PIPELOOM_EXECUTOR_SRC_UPDATES_UPDATE_GUARD_H_

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "executor/src/agreement/audit.h"
#include "executor/src/gradients/account.h"
#include "executor/src/rows/leftovers.h"
#include "executor/src/updates/choice_watch.h"
#include "executor/src/updates/rescaling.h"
#include "executor/src/updates/statistic_watch.h"

namespace pipeloom::internal {

// The time from a training step's end to the next one's start.
struct Interlude;

// A StatisticWatch follows the update after the first step, the second, the
// fourth and so on, after any whose gradients were read or kept or whose
// forwards kept something, and when the norm first counts a weight outside the
// stages. The other checks serve after every step. All see the thread that made
// the call. Methods may throw what libtorch throws.
class UpdateGuard {
 public:
  // Lasts for each call of any executor, whose operators are not the trainer's.
  class Pause {
   public:
    Pause();
    ~Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
  };

  // All must outlive it.
  UpdateGuard(const ExecutorOptions& options, const Account& account,
              Streams& streams)
      : options_(options), account_(account), streams_(streams) {}

  absl::Status BeginCall(bool training, Audit& audit);
  void EndStep(const Call& call, const Leftovers& leftovers,
               absl::Span<const Stage> stages);
  // Of the latest step's update. With `is_over`, nothing is to follow it.
  absl::Status Verdict(bool is_over) const;
  // Of the latest step that the audit has seen to.
  const std::optional<Rescaling>& rescaling() const { return rescaling_; }
  // If this rank's host has looked at its gradients: how the factor that it
  // gave the latest update compares with that of the update after `step`.
  const std::optional<Rescaling>& reaction() const { return reaction_; }
  void Clear() { interlude_.reset(); }

  // Optional, for an optimiser on this thread that is about to apply these
  // parts of gradients. It fails before the weights would go wrong, and returns
  // whether they were seen to come from some rank's gradients.
  static absl::StatusOr<bool> BeforeUpdate(const Tensors& gradients);
  // Optional too, on before and off after an update that is known to go weight
  // by weight. Its operators are then followed only for a StatisticWatch.
  static void Trust(bool trusts);

 private:
  void Conclude(const StatisticWatch& watch);

  const ExecutorOptions& options_;
  const Account& account_;
  Streams& streams_;
  uint64_t steps_ = 0;
  // Of the weights outside the stages that a step's norm has counted.
  size_t most_guests_ = 0;
  // For how many more steps to watch, until one is followed by an update.
  int patience_ = 0;
  std::shared_ptr<Interlude> interlude_;
  // The one before, while a step runs, if the trainer has kept something.
  std::optional<StatisticWatch> earlier_;
  // The interlude has it, except while a step runs.
  std::unique_ptr<ChoiceWatch> choices_;
  std::optional<Rescaling> rescaling_;
  int64_t step_ = 0;
  // The step has given the whole norm, or the trainer has been told of that.
  bool knows_of_norm_ = false;
  bool host_has_looked_ = false;
  // StatisticWatch::HostFactor(), when it was last above 0.
  std::optional<Rescaling> host_factor_;
  std::optional<Rescaling> reaction_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_UPDATES_UPDATE_GUARD_H_

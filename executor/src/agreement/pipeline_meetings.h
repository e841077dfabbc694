// What the ranks of a pipeline settle in each call, from host to host.

#ifndef PIPELOOM_EXECUTOR_SRC_AGREEMENT_PIPELINE_MEETINGS_H_
#define PIPELOOM_EXECUTOR_SRC_AGREEMENT_PIPELINE_MEETINGS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "executor/src/agreement/batch_prints.h"
#include "executor/src/agreement/forum.h"
#include "executor/src/agreement/minutes.h"
#include "executor/src/loss/weigher.h"
#include "executor/src/run/call.h"
#include "executor/src/run/program.h"
#include "executor/src/updates/rescaling.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom::internal {

// What a rank knows before a call, besides its arguments.
struct Standing {
  // The steps that its cost meter has timed, or kNone.
  int timed_steps = kNone;
  // Its weights are others than in its last training step, or differently
  // frozen.
  bool weights_changed = false;
  bool compares_batches = false;
  // These two are of the last stage's rank. Its loss has terms with weights of
  // their own, or may turn out to differ from other replicas'.
  bool weighs_terms = false;
  bool may_differ = false;
  std::optional<Rescaling> rescaling;
  std::optional<Rescaling> reaction;
};

class PipelineMeetings {
 public:
  // `executor` is its number among those of the group.
  PipelineMeetings(const Schedule& schedule, int executor, Forum forum,
                   Weigher& weigher, Audit& audit, FlightRecorder* recorder);

  // Before anything else is sent. Fails if the ranks are in different calls.
  // Otherwise it completes `call` and `standing`, starts the weigher, and has
  // `program` forget shapes that are out of date.
  absl::Status Open(Call& call, Program& program, Standing& standing);
  // The same for a call that is no step or evaluation.
  enum class Purpose { kStep, kEvaluate, kGather, kAlign };
  absl::Status Open(Purpose purpose, int64_t step);

  // Gives every rank the last stage's `text`.
  absl::Status Share(const Call& call, std::string& text);

  // `side_inputs` are those that have got a gradient on this rank.
  absl::Status Close(const Call& call,
                     const std::vector<std::string>& side_inputs);
  // Whether some stage reads LossWeight.
  bool wants_weights() const { return wants_weights_; }

  void Clear() { forum_.Clear(); }

 private:
  Ballot Begin(Purpose purpose, int64_t step) const;
  absl::Status CastPrints(const Call& call, Ballot& ballot);
  absl::Status Meet(const Call& call, Ballot& ballot);
  absl::Status Agree(const Ballot& ballot, Call& call);

  const int rank_;
  const int first_rank_;
  const int last_rank_;
  const int executor_;
  Forum forum_;
  Weigher& weigher_;
  Minutes minutes_;
  BatchPrinter printer_;
  bool follows_ = false;
  bool meets_at_close_ = true;
  bool has_trained_ = false;
  bool has_scaled_ = false;
  bool wants_weights_ = false;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_AGREEMENT_PIPELINE_MEETINGS_H_

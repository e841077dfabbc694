#include "executor/src/agreement/pipeline_meetings.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "executor/src/loss/divisors.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// The first three mean the same in every ballot that opens a call.
enum Question {
  kExecutor,
  kPurpose,
  kStepNumber,
  kReduceGradients,
  kLossScale,
  kMaxNorm,
  kStepWeight,
  kDivides,
  kTimedSteps,
  kBatchRows,
  kActive,
  kInputRows,
  kBatchDigest,
  kInputsPrint,
  kTargetsPrint,
  kRescaledStep,
  kRescaling,
  kStepBeforeReaction,
  kReaction,
  // One rank's yes is enough for these.
  kSharesOverflow,
  kStagesSkip,
  kWeightsChanged,
  kForgetsShapes,
  kSideNeedsGradient,
  kWantsWeights,
  kReplicasCompare,
  kWeighsTermsApart,
  // The last stage's Tally.
  kBasis,
  kIsGuess,
  kOnDevice,
  kUneven,
  kFixedWeight,
  kFirstTotal,
};

// Those of the meeting that closes a call, which reuses kWantsWeights.
enum Closing { kReadAGuess, kGuessedWrong, kFirstSideInput };
constexpr int kSideInputSlots = 15;
static_assert(kFirstSideInput + kSideInputSlots <= int{kWantsWeights});
static_assert(kFirstTotal + kCounted <= Ballot().votes.size());

std::string PurposeName(double purpose) {
  constexpr const char* kNames[] = {"step", "evaluate", "gather",
                                    "align_weights"};
  return kNames[std::clamp(static_cast<int>(purpose), 0, 3)];
}

absl::Status CheckSameCall(const Ballot& ballot) {
  Dissent dissent("rank");
  dissent.Check(
      "which of the group's executors they call, in the order of "
      "their making",
      ballot.votes[kExecutor],
      [](double n) { return absl::StrCat("executor ", n); });
  dissent.Check("the call", ballot.votes[kPurpose], PurposeName);
  dissent.Check("the step's number", ballot.votes[kStepNumber]);
  return dissent.status();
}

absl::Status CheckSameBatch(const Ballot& ballot) {
  const bool is_told = ballot.votes[kBatchDigest].differ();
  const Votes& inputs = ballot.votes[is_told ? kBatchDigest : kInputsPrint];
  // One alone may be augmented at random, or be a placeholder.
  if (!is_told && !(inputs.differ() && ballot.votes[kTargetsPrint].differ()))
    return absl::OkStatus();
  const auto [one, other] = std::minmax(inputs.low_rank, inputs.high_rank);
  return absl::FailedPreconditionError(absl::StrFormat(
      "ranks %d and %d were given different batches, so one's inputs would "
      "meet the other's targets. Let the sampler go by the replica and not by "
      "the rank, and give it a generator of its own that all ranks seed "
      "alike%s",
      one, other,
      is_told ? ""
              : ", or give made-up targets to the last stage's rank alone. If "
                "a trainable encoder makes both, put it in the pipeline"));
}

// One device may be further behind than another.
bool DifferAfterOneStep(const Votes& steps, const Votes& factors) {
  return factors.differ() && !steps.differ() &&
         FactorsDiffer(factors.low, factors.high);
}

absl::Status CheckSameReaction(const Ballot& ballot) {
  const Votes& factors = ballot.votes[kReaction];
  if (!DifferAfterOneStep(ballot.votes[kStepBeforeReaction], factors))
    return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "each host has read its own gradients, and then rank %d has %s its "
      "update "
      "and rank %d has not done the same; go by the step's `grad_norm`, which "
      "`max_grad_norm` gives, or turn `check_updates` off",
      factors.low_rank, factors.low == 0 ? "skipped" : "rescaled",
      factors.high_rank));
}

absl::Status CheckSameRescaling(const Ballot& ballot) {
  const Votes& steps = ballot.votes[kRescaledStep];
  const Votes& factors = ballot.votes[kRescaling];
  if (!DifferAfterOneStep(steps, factors)) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "after step %.0f the gradients were multiplied by %.3g on rank %d and by "
      "%.3g on rank %d, as when each clips by its own norm; give "
      "`max_grad_norm` to the step, or turn `check_updates` off",
      steps.high, factors.low, factors.low_rank, factors.high,
      factors.high_rank));
}

bool SideNeedsGradient(const Call& call) {
  return std::ranges::any_of(call.microbatches, [](const Batch& batch) {
    return std::ranges::any_of(batch.side, [](const auto& entry) {
      return entry.second.defined() && entry.second.requires_grad();
    });
  });
}

bool IsFromSeveral(const Votes& votes) {
  return !votes.empty() && votes.low_rank != votes.high_rank;
}

void CastTally(const Tally& tally, int rank, Ballot& ballot) {
  ballot.votes[kBasis].Cast(static_cast<int>(tally.basis), rank);
  ballot.votes[kFixedWeight].Cast(tally.weight, rank);
  if (tally.is_guess) ballot.votes[kIsGuess].Cast(1, rank);
  if (tally.on_device) ballot.votes[kOnDevice].Cast(1, rank);
  if (tally.uneven) ballot.votes[kUneven].Cast(1, rank);
  for (int index = 0; tally.totals && index < kCounted; ++index)
    ballot.votes[kFirstTotal + index].Cast((*tally.totals)[index], rank);
}

Tally ReadTally(const Ballot& ballot) {
  Tally tally = {.basis = static_cast<Basis>(ballot.votes[kBasis].high),
                 .is_guess = !ballot.votes[kIsGuess].empty(),
                 .on_device = !ballot.votes[kOnDevice].empty(),
                 .uneven = !ballot.votes[kUneven].empty(),
                 .weight = ballot.votes[kFixedWeight].high};
  if (ballot.votes[kFirstTotal].empty()) return tally;
  Totals& totals = tally.totals.emplace();
  for (int index = 0; index < kCounted; ++index)
    totals[index] = ballot.votes[kFirstTotal + index].high;
  return tally;
}

}  // namespace

PipelineMeetings::PipelineMeetings(const Schedule& schedule, int executor,
                                   Forum forum, Weigher& weigher, Audit& audit,
                                   FlightRecorder* recorder)
    : rank_(forum.group().rank()),
      first_rank_(schedule.placement.front()),
      last_rank_(schedule.placement.back()),
      executor_(executor),
      forum_(std::move(forum)),
      weigher_(weigher),
      minutes_(CollectiveKind::kMeeting,
               forum_.group().size() > 1 ? recorder : nullptr),
      printer_(audit, forum_.group().device().is_cpu()) {}

Ballot PipelineMeetings::Begin(Purpose purpose, int64_t step) const {
  Ballot ballot;
  ballot.votes[kExecutor].Cast(executor_, rank_);
  ballot.votes[kPurpose].Cast(static_cast<int>(purpose), rank_);
  ballot.votes[kStepNumber].Cast(static_cast<double>(step), rank_);
  return ballot;
}

absl::Status PipelineMeetings::Meet(const Call& call, Ballot& ballot) {
  return minutes_.Keep(call, [&] {
    PIPELOOM_RETURN_IF_ERROR(forum_.Meet(ballot));
    return forum_.Adjourn();
  });
}

absl::Status PipelineMeetings::CastPrints(const Call& call, Ballot& ballot) {
  if (first_rank_ == last_rank_ ||
      (rank_ != first_rank_ && rank_ != last_rank_))
    return absl::OkStatus();
  PIPELOOM_ASSIGN_OR_RETURN(const auto prints, printer_.See(call));
  if (prints) {
    ballot.votes[kInputsPrint].Cast(AsVote(prints->inputs), rank_);
    ballot.votes[kTargetsPrint].Cast(AsVote(prints->targets), rank_);
  }
  return absl::OkStatus();
}

absl::Status PipelineMeetings::Open(Purpose purpose, int64_t step) {
  Ballot ballot = Begin(purpose, step);
  PIPELOOM_RETURN_IF_ERROR(forum_.Meet(ballot));
  PIPELOOM_RETURN_IF_ERROR(forum_.Adjourn());
  return CheckSameCall(ballot);
}

absl::Status PipelineMeetings::Open(Call& call, Program& program,
                                    Standing& standing) {
  minutes_.BeginCall();
  // With no backward, an earlier rank may already be at its next call.
  follows_ = !call.training && first_rank_ == 0;
  const StepOptions& options = call.options;
  Ballot ballot =
      Begin(call.is_step ? Purpose::kStep : Purpose::kEvaluate, call.step);
  const auto cast = [&](Question question, double value) {
    ballot.votes[question].Cast(value, rank_);
  };
  const auto affirm = [&](Question question, bool holds) {
    if (holds) cast(question, 1);
  };
  if (call.training) {
    cast(kReduceGradients, options.reduce_gradients ? 1 : 0);
    cast(kMaxNorm, options.max_grad_norm.value_or(0));
    cast(kStepWeight, options.weight);
    cast(kDivides, options.divide_afterwards ? 1 : 0);
    if (options.loss_scale != 1 || options.share_overflow ||
        call.has_last_stage) {
      cast(kLossScale, options.loss_scale);
    }
    affirm(kSharesOverflow, options.share_overflow);
    affirm(kStagesSkip, !options.stages_reduce);
    affirm(kWeightsChanged, standing.weights_changed);
    affirm(kSideNeedsGradient, SideNeedsGradient(call));
    affirm(kWantsWeights, weigher_.reads() > 0);
    affirm(kReplicasCompare,
           standing.may_differ ||
               (call.has_last_stage && weigher_.replicas_compare()));
    affirm(kWeighsTermsApart, standing.weighs_terms);
  }
  cast(kTimedSteps, standing.timed_steps);
  if (options.batch_rows)
    cast(kBatchRows, static_cast<double>(*options.batch_rows));
  if (options.batch_digest) cast(kBatchDigest, AsVote(*options.batch_digest));
  if (call.active < call.microbatches.size()) cast(kActive, call.active);
  if (rank_ == first_rank_) {
    int64_t rows = 0;
    for (int index = 0; index < call.active; ++index)
      rows += RowsOf(call.microbatch(index).inputs).value_or(1);
    cast(kInputRows, static_cast<double>(rows));
  }
  if (call.training && standing.rescaling) {
    cast(kRescaledStep, static_cast<double>(standing.rescaling->step));
    cast(kRescaling, standing.rescaling->factor);
  }
  if (standing.reaction) {
    cast(kStepBeforeReaction, static_cast<double>(standing.reaction->step));
    cast(kReaction, standing.reaction->factor);
  }
  if (standing.compares_batches)
    PIPELOOM_RETURN_IF_ERROR(CastPrints(call, ballot));
  if (!follows_ || rank_ == 0) {
    const uint64_t signature = call.training ? 0 : call.Signature();
    affirm(kForgetsShapes,
           std::exchange(program.signature, signature) != signature ||
               !program.shapes_known);
  }
  Tally tally;
  if (call.has_last_stage) {
    PIPELOOM_ASSIGN_OR_RETURN(tally, weigher_.Count(call));
    CastTally(tally, rank_, ballot);
  }

  PIPELOOM_RETURN_IF_ERROR(
      follows_ ? minutes_.Keep(call, [&] { return forum_.Follow(ballot); })
               : Meet(call, ballot));
  PIPELOOM_RETURN_IF_ERROR(Agree(ballot, call));
  standing.weights_changed = !ballot.votes[kWeightsChanged].empty();
  program.shapes_known =
      ballot.votes[kForgetsShapes].empty() && !standing.weights_changed;
  if (!call.training && !call.has_last_stage) return absl::OkStatus();

  tally = ReadTally(ballot);
  weigher_.Adopt(tally, call, ballot.votes[kInputRows].value_or(1));
  if (!call.training) return absl::OkStatus();
  wants_weights_ = !ballot.votes[kWantsWeights].empty();
  if (!call.has_last_stage && !wants_weights_ &&
      !ballot.votes[kWeighsTermsApart].empty())
    weigher_.Withhold();
  meets_at_close_ = !std::exchange(has_trained_, true) || tally.is_guess ||
                    !ballot.votes[kReplicasCompare].empty() ||
                    IsFromSeveral(ballot.votes[kSideNeedsGradient]);
  if (!tally.uneven) return absl::OkStatus();
  std::vector<double>& counts = weigher_.counts();
  std::string bytes(reinterpret_cast<const char*>(counts.data()),
                    counts.size() * sizeof(double));
  PIPELOOM_RETURN_IF_ERROR(forum_.Broadcast(bytes, last_rank_));
  std::memcpy(counts.data(), bytes.data(), bytes.size());
  return forum_.Adjourn();
}

absl::Status PipelineMeetings::Agree(const Ballot& ballot, Call& call) {
  PIPELOOM_RETURN_IF_ERROR(CheckSameCall(ballot));
  const auto& votes = ballot.votes;
  Dissent dissent("rank");
  dissent.Check("reduce_gradients", votes[kReduceGradients], Dissent::OnOrOff);
  dissent.Check("loss_scale", votes[kLossScale]);
  dissent.Check("max_grad_norm", votes[kMaxNorm], Dissent::NumberOrNone);
  dissent.Check("the step's weight", votes[kStepWeight]);
  dissent.Check("scale_grads", votes[kDivides], Dissent::OnOrOff);
  dissent.Check("the measuring of costs", votes[kTimedSteps], [](double steps) {
    return steps < 0 ? "none" : absl::StrCat(steps, " steps timed");
  });
  dissent.Check(
      "the size of the batch, or one has a keyword input that is no part of it",
      votes[kBatchRows], [](double n) { return absl::StrCat(n, " rows"); });
  dissent.Check("the number of microbatches", votes[kActive]);
  PIPELOOM_RETURN_IF_ERROR(dissent.status());
  PIPELOOM_RETURN_IF_ERROR(CheckSameBatch(ballot));
  PIPELOOM_RETURN_IF_ERROR(CheckSameRescaling(ballot));
  PIPELOOM_RETURN_IF_ERROR(CheckSameReaction(ballot));

  call.active = static_cast<int>(votes[kActive].value_or(call.active));
  if (!votes[kBatchRows].empty())
    call.options.batch_rows = static_cast<int64_t>(votes[kBatchRows].high);
  call.options.loss_scale = votes[kLossScale].value_or(1);
  has_scaled_ |= call.options.loss_scale > 1;
  call.options.share_overflow = has_scaled_ || !votes[kSharesOverflow].empty();
  call.reduces = call.options.reduce_gradients && votes[kStagesSkip].empty();
  return absl::OkStatus();
}

absl::Status PipelineMeetings::Share(const Call& call, std::string& text) {
  Ballot ballot;
  if (rank_ == last_rank_)
    ballot.votes[0].Cast(static_cast<double>(text.size()), rank_);
  PIPELOOM_RETURN_IF_ERROR(Meet(call, ballot));
  text.resize(static_cast<size_t>(ballot.votes[0].high));
  if (text.empty()) return absl::OkStatus();
  PIPELOOM_RETURN_IF_ERROR(forum_.Broadcast(text, last_rank_));
  return forum_.Adjourn();
}

absl::Status PipelineMeetings::Close(
    const Call& call, const std::vector<std::string>& side_inputs) {
  // A rank whose sends were buffered has not waited for a late one until here.
  if (follows_) return minutes_.Keep(call, [&] { return forum_.Adjourn(); });
  if (!call.training || !meets_at_close_) return absl::OkStatus();
  Ballot ballot;
  if (weigher_.was_read()) ballot.votes[kReadAGuess].Cast(1, rank_);
  if (weigher_.guessed_wrong()) ballot.votes[kGuessedWrong].Cast(1, rank_);
  if (weigher_.reads() > 0) ballot.votes[kWantsWeights].Cast(1, rank_);
  const auto votes_on = [&](const std::string& name) -> Votes& {
    return ballot.votes[kFirstSideInput +
                        std::hash<std::string>()(name) % kSideInputSlots];
  };
  for (const std::string& name : side_inputs)
    votes_on(name).Cast(AsVote(std::hash<std::string>()(name)), rank_);
  PIPELOOM_RETURN_IF_ERROR(Meet(call, ballot));

  wants_weights_ = !ballot.votes[kWantsWeights].empty();
  if (!ballot.votes[kReadAGuess].empty() &&
      !ballot.votes[kGuessedWrong].empty()) {
    return AskForReduction(absl::StrFormat(
        "rank %d read loss_weight before the first loss had shown it",
        ballot.votes[kReadAGuess].low_rank));
  }
  for (int slot = 0; slot < kSideInputSlots; ++slot) {
    const Votes& votes = ballot.votes[kFirstSideInput + slot];
    if (!IsFromSeveral(votes) || votes.differ()) continue;
    const auto own = std::ranges::find_if(side_inputs, [&](const auto& name) {
      return &votes_on(name) == &votes;
    });
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s needs a gradient, and ranks %d and %d would each get only their "
        "own stages' share of it; pass it to the first stage and on through "
        "the outputs, or make it a tied weight",
        own == side_inputs.end()
            ? "a keyword input"
            : absl::StrCat("the keyword input \"", *own, "\""),
        votes.low_rank, votes.high_rank));
  }
  return absl::OkStatus();
}

}  // namespace pipeloom::internal

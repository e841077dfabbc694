#include "executor/src/agreement/loss_votes.h"

#include <cmath>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "executor/src/agreement/minutes.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

enum LossQuestion {
  kLearntBasis = LossVotes::kFirstQuestion,
  kRatio,
  kEvenStatistic,
  kStatisticVaries,
  kRestsOnTrials,
  kIsIdle,
  kBranches,
  // These three are of the second meeting.
  kAnswers,
  kPath,
  kIsVouchedFor,
  // For each basis: whether an idle replica weighs anything under it, and
  // whether an evaluation has refuted it.
  kFirstIdleWeight,
  kFirstRuledOut = kFirstIdleWeight + kCounted,
};
static_assert(kFirstRuledOut + Bases().size() <= Ballot().votes.size());

absl::Status CompareDivisors(const Ballot& ballot) {
  const auto differ = [&](LossQuestion question) {
    return ballot.votes[question].high > ballot.votes[question].low * 1.0001;
  };
  if (ballot.votes[kLearntBasis].differ() || differ(kRatio))
    return RefuseOtherDivisors();
  if (!differ(kEvenStatistic) || !ballot.votes[kStatisticVaries].empty())
    return absl::OkStatus();
  return AskForReduction(
      "its rows go by a statistic of them, such as a mask's mean, that is "
      "another on other replicas");
}

// A replica that has learnt nothing does no harm if the others are sure of a
// basis under which it weighs nothing.
absl::Status CheckIdle(const Ballot& ballot, Basis basis) {
  const Votes& idle = ballot.votes[kIsIdle];
  if (!idle.differ() || basis >= Basis::kSum ||
      (ballot.votes[kFirstIdleWeight + static_cast<int>(basis)].empty() &&
       ballot.votes[kRestsOnTrials].empty()))
    return absl::OkStatus();
  return AskForReduction(absl::StrCat(
      "it has been 0 or empty in all of replica ", idle.high_rank,
      "'s microbatches so far, which does not show what they weigh"));
}

}  // namespace

void LossVotes::Cast(const Call& call, Ballot& ballot) {
  if (!call.has_last_stage) return;
  const auto cast = [&](size_t question, double value) {
    ballot.votes[question].Cast(value, replica_);
  };
  ReplicaEvidence& own = study_.evidence(call);
  if (call.training && !weigher_.is_guess())
    cast(kLearntBasis, static_cast<int>(weigher_.basis()));
  if (const auto ratio = study_.ratio()) cast(kRatio, *ratio);
  if (const auto size = own.statistic.Take())
    std::isnan(*size) ? cast(kStatisticVaries, 1) : cast(kEvenStatistic, *size);
  if (const auto digest = own.branch.Digest()) cast(kBranches, AsVote(*digest));
  if (own.rests_on_trials) cast(kRestsOnTrials, 1);
  const bool is_idle = weigher_.is_guess() && (call.training || own.is_blank);
  cast(kIsIdle, is_idle ? 1 : 0);
  for (size_t index = 0; is_idle && index < kCounted; ++index) {
    if (weigher_.totals()[index] != 0) cast(kFirstIdleWeight + index, 1);
  }
  for (size_t index = 0; index < Bases().size(); ++index) {
    if (study_.ruled_out()[index]) cast(kFirstRuledOut + index, 1);
  }
}

absl::Status LossVotes::Judge(const Call& call, const Ballot& ballot,
                              Meet meet) {
  if (!call.has_last_stage) return absl::OkStatus();
  const EvenBranch branches = std::exchange(study_.evidence(call).branch, {});
  PIPELOOM_RETURN_IF_ERROR(CompareDivisors(ballot));
  if (!call.training) {
    Bases bases;
    for (size_t index = 0; index < bases.size(); ++index)
      bases[index] = !ballot.votes[kFirstRuledOut + index].empty();
    PIPELOOM_RETURN_IF_ERROR(
        study_.RuleOut(bases, "other replicas' evaluations fit other weights"));
  } else if (ballot.votes[kLearntBasis].empty()) {
    return absl::OkStatus();
  } else if (weigher_.is_guess()) {
    weigher_.Suppose(static_cast<Basis>(ballot.votes[kLearntBasis].high));
  }
  PIPELOOM_RETURN_IF_ERROR(CheckIdle(ballot, weigher_.basis()));
  return ballot.votes[kBranches].differ() ? CompareBranches(branches, meet)
                                          : absl::OkStatus();
}

absl::Status LossVotes::CompareBranches(const EvenBranch& own,
                                        Meet meet) const {
  Ballot ballot;
  for (const std::vector<Branch>& of_call : own.Weighed(weigher_.basis())) {
    for (const Branch& branch : of_call) {
      ballot.votes[kAnswers].Cast(AsVote(branch.answers), replica_);
      ballot.votes[kPath].Cast(AsVote(branch.path), replica_);
      // Where the paths vary, they have been held against each other.
      if (branch.path != of_call[0].path ||
          (branch.is_by_own_masks && weigher_.is_total()))
        ballot.votes[kIsVouchedFor].Cast(1, replica_);
    }
  }
  PIPELOOM_RETURN_IF_ERROR(meet(ballot));
  if (!ballot.votes[kAnswers].differ() || !ballot.votes[kPath].differ() ||
      !ballot.votes[kIsVouchedFor].empty())
    return absl::OkStatus();
  return AskForReduction(
      "it branches on the data, as in `if mask.any()`, and other replicas take "
      "another path");
}

}  // namespace pipeloom::internal

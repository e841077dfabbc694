#include "executor/src/agreement/loss_votes.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "executor/src/agreement/minutes.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

enum LossQuestion {
  kLearntBasis = LossVotes::kFirstQuestion,
  kRatio,
  kRestsOnTrials,
  kIsIdle,
  kBranches,
  kHasFigures,
  kMayGoByRows,
  // For each basis: whether an idle replica weighs anything under it, and
  // whether an evaluation has refuted it.
  kFirstIdleWeight,
  kFirstRuledOut = kFirstIdleWeight + kCounted,
};
static_assert(kFirstRuledOut + Bases().size() <= Ballot().votes.size());

// Those of the second meeting, whose first vote is the occasion's.
enum EvidenceQuestion {
  // Of the losses that weigh anything, and of all.
  kWeighedAnswers = 1,
  kWeighedPath,
  kAnswers,
  kPath,
  kPathVaries,
  kIsByOwnMasks,
  kWeighsZero,
  kFirstFigure,
};
static_assert(kFirstFigure + ReplicaEvidence::kPlaces <= Ballot().votes.size());

bool AreApart(const Votes& votes) { return votes.high > votes.low * 1.0001; }

absl::Status JudgeBranches(const Ballot& ballot, Basis basis) {
  const auto& votes = ballot.votes;
  // Such a sum stands aside for nothing.
  if (basis == Basis::kSum && !votes[kIsByOwnMasks].empty())
    return absl::OkStatus();
  // Where the paths vary, they have been held against each other. That does not
  // show what a loss of 0 has left out.
  const bool weighed_differ = votes[kWeighedAnswers].differ() &&
                              votes[kWeighedPath].differ() &&
                              votes[kPathVaries].empty();
  const bool stands_aside = votes[kAnswers].differ() && votes[kPath].differ() &&
                            !votes[kWeighsZero].empty();
  return weighed_differ || stands_aside
             ? AskForReduction(
                   "it branches on the data, as in `if "
                   "mask.any()`, and other replicas take another "
                   "path")
             : absl::OkStatus();
}

absl::Status JudgeFigures(const Ballot& ballot, bool may_go_by_rows) {
  for (int place = 0; place < ReplicaEvidence::kPlaces; ++place) {
    const Votes& votes = ballot.votes[kFirstFigure + place];
    if (votes.low >= 0 && AreApart(votes) &&
        (place != ReplicaEvidence::kRowsPlace || may_go_by_rows)) {
      return AskForReduction(
          "its rows may go by a count or a statistic of them, such as a mask's "
          "mean, that is another on other replicas");
    }
  }
  return absl::OkStatus();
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
  const ReplicaEvidence& own = study_.evidence(call);
  if (call.training && !weigher_.is_guess())
    cast(kLearntBasis, static_cast<int>(weigher_.basis()));
  if (const auto ratio = study_.ratio()) cast(kRatio, *ratio);
  if (const auto digest = own.BranchDigest()) cast(kBranches, AsVote(*digest));
  if (own.has_figures()) cast(kHasFigures, 1);
  if (own.may_go_by_rows()) cast(kMayGoByRows, 1);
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
  const auto& votes = ballot.votes;
  if (votes[kLearntBasis].differ() || AreApart(votes[kRatio]))
    return RefuseOtherDivisors();
  if (!call.training) {
    Bases bases;
    for (size_t index = 0; index < bases.size(); ++index)
      bases[index] = !votes[kFirstRuledOut + index].empty();
    PIPELOOM_RETURN_IF_ERROR(
        study_.RuleOut(bases, "other replicas' evaluations fit other weights"));
  } else if (weigher_.is_guess() && !votes[kLearntBasis].empty()) {
    weigher_.Suppose(static_cast<Basis>(votes[kLearntBasis].high));
  }
  PIPELOOM_RETURN_IF_ERROR(CheckIdle(ballot, weigher_.basis()));
  ReplicaEvidence& own = study_.evidence(call);
  if (votes[kBranches].differ() || !votes[kHasFigures].empty()) {
    // If all are idle, any of their losses may be one that counts.
    const Basis basis =
        votes[kIsIdle].low == 1 ? Basis::kFixed : weigher_.basis();
    PIPELOOM_RETURN_IF_ERROR(CompareEvidence(own, basis, ballot, meet));
  }
  own.Clear();
  return absl::OkStatus();
}

absl::Status LossVotes::CompareEvidence(const ReplicaEvidence& own, Basis basis,
                                        const Ballot& ballot, Meet meet) const {
  Ballot second;
  const auto cast = [&](size_t question, double value) {
    second.votes[question].Cast(value, replica_);
  };
  for (const auto& of_call : own.BranchesOfCalls(basis)) {
    const auto first =
        std::ranges::find_if(of_call, &ReplicaEvidence::Taken::weighs);
    for (const auto& [branch, weighs, is_zero] : of_call) {
      cast(kAnswers, AsVote(branch.answers));
      cast(kPath, AsVote(branch.path));
      if (branch.is_by_own_masks) cast(kIsByOwnMasks, 1);
      if (!weighs) continue;
      cast(kWeighedAnswers, AsVote(branch.answers));
      cast(kWeighedPath, AsVote(branch.path));
      if (branch.path != first->branch.path) cast(kPathVaries, 1);
      if (is_zero) cast(kWeighsZero, 1);
    }
  }
  for (const auto& [place, figure] : own.FiguresUnder(basis))
    cast(kFirstFigure + place, figure);
  PIPELOOM_RETURN_IF_ERROR(meet(second));
  if (ballot.votes[kBranches].differ())
    PIPELOOM_RETURN_IF_ERROR(JudgeBranches(second, basis));
  return JudgeFigures(second, !ballot.votes[kMayGoByRows].empty());
}

}  // namespace pipeloom::internal

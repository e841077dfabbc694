#include "executor/src/agreement/replica_meetings.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <functional>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "executor/src/gradients/gradient_bucket.h"
#include "executor/src/run/layout.h"
#include "executor/src/startup/setup.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

enum ReplicaQuestion {
  // Which meeting of a call this is.
  kOccasion,
  kReduces,
  kIsWaiting,
  kScale,
  kClipsAt,
  kNumWeights,
  kWeightsDigest,
  kCountsOnDevice,
  kOwnTotal,
  kStillGuesses,
  kIsExact,
  kMetricNames,
  kWeighsTerms,
};
static_assert(kWeighsTerms < LossVotes::kFirstQuestion);

constexpr double kOpening = 0;
constexpr double kClosing = 1;
constexpr double kSharing = 2;
constexpr double kReweighing = 3;

std::string OccasionName(double occasion) {
  return occasion == kOpening   ? "the start of a step"
         : occasion == kClosing ? "the end of a step"
         : occasion == kSharing ? "a loss to share"
                                : "their first loss";
}

void CastWeights(const Account& account, const Tensors& weights, int replica,
                 Ballot& ballot) {
  ballot.votes[kNumWeights].Cast(static_cast<double>(std::ranges::count_if(
                                     weights, &at::Tensor::requires_grad)),
                                 replica);
  ballot.votes[kWeightsDigest].Cast(AsVote(account.Digest(weights)), replica);
}

Ballot SharingBallot(const CallOutcome& outcome, int replica) {
  Ballot ballot;
  ballot.votes[kOccasion].Cast(kSharing, replica);
  ballot.votes[kMetricNames].Cast(
      AsVote(std::hash<std::string>()(outcome.Keys())), replica);
  return ballot;
}

std::string AsDigest(double vote) {
  return absl::StrFormat("the digest %x", static_cast<uint64_t>(vote));
}

}  // namespace

ReplicaMeetings::ReplicaMeetings(const ExecutorOptions& options,
                                 const Agreement& agreement, Account& account,
                                 Weigher& weigher, LossStudy& study,
                                 Audit& audit, Streams& streams,
                                 FlightRecorder* recorder)
    : options_(options),
      agreement_(agreement),
      account_(account),
      weigher_(weigher),
      study_(study),
      audit_(audit),
      streams_(streams),
      loss_votes_(study, weigher, agreement.replica),
      // A record knows the members of no other group.
      minutes_(CollectiveKind::kReplicaMeeting,
               options.data_parallel != nullptr ? recorder : nullptr) {}

absl::Status ReplicaMeetings::Connect(bool trains, Watchdog& watchdog) {
  if (options_.share_over_wrappers && !agreement_.last_stage_has_replicas) {
    return absl::InvalidArgumentError(
        "share_over_wrappers needs the last stage to be wrapped too");
  }
  meets_ = options_.data_parallel != nullptr || options_.share_over_wrappers ||
           agreement_.weighs_replicas;
  for (Transport* group : ReplicaGridOf(options_)) {
    if (!trains && !Shares(*group)) continue;
    Transport* hosts = nullptr;
    if (meets_ || !group->stream()) {
      PIPELOOM_ASSIGN_OR_RETURN(hosts,
                                groups_.emplace_back(SharedGroup::Of(*group))
                                    ->ConnectHosts(*group, streams_, watchdog));
    }
    if (hosts != nullptr)
      PIPELOOM_RETURN_IF_ERROR(hosts->Connect(Forum::Links(group->size())));
    forums_.emplace_back(*group, hosts, streams_);
    size_ *= group->size();
  }
  return absl::OkStatus();
}

absl::Status ReplicaMeetings::Meet(const Call& call, Ballot& ballot) {
  const bool everywhere = ballot.votes[kOccasion].high != kSharing;
  PIPELOOM_RETURN_IF_ERROR(minutes_.Keep(call, [&] {
    for (Forum& forum : forums_) {
      if (!everywhere && !Shares(forum.group())) continue;
      PIPELOOM_RETURN_IF_ERROR(forum.Meet(ballot));
      PIPELOOM_RETURN_IF_ERROR(forum.Adjourn());
    }
    return absl::OkStatus();
  }));
  Dissent dissent("replica");
  dissent.Check("where they are", ballot.votes[kOccasion], OccasionName);
  return dissent.status();
}

absl::StatusOr<Ballot> ReplicaMeetings::Attend(const Call& call, bool waiting) {
  Ballot ballot;
  const auto cast = [&](ReplicaQuestion question, double value) {
    ballot.votes[question].Cast(value, agreement_.replica);
  };
  cast(kOccasion, kOpening);
  cast(kReduces, call.reduces ? 1 : 0);
  cast(kIsWaiting, waiting ? 1 : 0);
  cast(kStillGuesses, weigher_.is_guess() ? 1 : 0);
  cast(kScale, call.options.loss_scale);
  cast(kClipsAt, call.options.max_grad_norm.value_or(0));
  cast(kCountsOnDevice, weigher_.on_device() ? 1 : 0);
  cast(kOwnTotal, weigher_.totals()[static_cast<int>(Basis::kLabels)] +
                      weigher_.totals()[static_cast<int>(Basis::kRows)]);
  if (options_.data_parallel != nullptr)
    CastWeights(account_, account_.listed().all, agreement_.replica, ballot);
  std::ranges::copy(weigher_.totals(), ballot.sums.begin());
  PIPELOOM_RETURN_IF_ERROR(Meet(call, ballot));

  is_ahead_ = call.reduces && ballot.votes[kReduces].differ();
  if (ballot.votes[kReduces].low == 0) return ballot;
  Dissent dissent("replica");
  dissent.Check("loss_scale", ballot.votes[kScale]);
  dissent.Check("max_grad_norm", ballot.votes[kClipsAt], Dissent::NumberOrNone);
  dissent.Check("the number of trainable weights", ballot.votes[kNumWeights]);
  dissent.Check("which weights are trainable, or on their sizes and types",
                ballot.votes[kWeightsDigest], AsDigest);
  PIPELOOM_RETURN_IF_ERROR(dissent.status());
  return ballot;
}

Totals ReplicaMeetings::MeansIn(const Ballot& ballot) const {
  Totals means;
  std::ranges::transform(ballot.sums, means.begin(),
                         [&](double sum) { return sum / size_; });
  return means;
}

absl::Status ReplicaMeetings::Reweigh(const Call& call) {
  TermWeigher& terms = study_.terms();
  if (weigher_.awaits_replicas()) {
    Ballot ballot;
    ballot.votes[kOccasion].Cast(kReweighing, agreement_.replica);
    ballot.votes[kWeighsTerms].Cast(terms.is_on() ? 1 : 0, agreement_.replica);
    std::ranges::copy(weigher_.totals(), ballot.sums.begin());
    PIPELOOM_RETURN_IF_ERROR(Meet(call, ballot));
    if (ballot.votes[kWeighsTerms].differ()) return RefuseOtherDivisors();
    weigher_.ReviseMeanTotals(MeansIn(ballot));
  }
  return terms.EndForward(
      call, [&](const at::Tensor& tensor) { return Average(tensor); });
}

absl::Status ReplicaMeetings::WeighReplica(const Call& call,
                                           const Ballot& ballot) {
  if (!agreement_.last_stage_has_replicas && weigher_.basis() < Basis::kSum &&
      ballot.votes[kOwnTotal].differ()) {
    return AskForReduction(
        "the replicas' batches differ in size, and the last stage's rank has "
        "no group in which to learn that; wrap that stage too");
  }
  weigher_.SetMeanTotals(MeansIn(ballot));
  if (!call.has_last_stage) return absl::OkStatus();
  // One that is ahead would not come.
  const bool will_meet =
      !ballot.votes[kReduces].differ() && agreement_.last_stage_has_replicas;
  if (will_meet && ballot.votes[kStillGuesses].low == 1)
    weigher_.AwaitReplicas();
  study_.terms().AwaitReplicas(will_meet);
  Dissent dissent("replica");
  dissent.Check("whether their labels are on the device",
                ballot.votes[kCountsOnDevice], Dissent::OnOrOff);
  if (!dissent.status().ok() || !weigher_.on_device()) return dissent.status();
  return Average(weigher_.device_total());
}

absl::Status ReplicaMeetings::Average(const at::Tensor& tensor,
                                      bool everywhere) {
  for (const Forum& forum : forums_) {
    if (!everywhere && !Shares(forum.group())) continue;
    PIPELOOM_RETURN_IF_ERROR(Sum(forum.group(), tensor));
    tensor.div_(forum.group().size());
  }
  return absl::OkStatus();
}

absl::Status ReplicaMeetings::Sum(Transport& group, const at::Tensor& tensor) {
  const at::Tensor there = tensor.to(group.device());
  PIPELOOM_RETURN_IF_ERROR(
      streams_.AllReduceInOrder(group, {there}, AllRanks(group)));
  tensor.copy_(there);
  return absl::OkStatus();
}

absl::Status ReplicaMeetings::Open(const Call& call) {
  minutes_.BeginCall();
  is_ahead_ = false;
  if (forums_.empty() || !meets_ ||
      !(call.reduces || agreement_.weighs_replicas)) {
    return absl::OkStatus();
  }
  PIPELOOM_ASSIGN_OR_RETURN(const Ballot ballot,
                            Attend(call, /*waiting=*/false));
  if (agreement_.weighs_replicas && ballot.votes[kIsWaiting].high == 0)
    PIPELOOM_RETURN_IF_ERROR(WeighReplica(call, ballot));
  return options_.data_parallel != nullptr ? AwaitOthers(call)
                                           : absl::OkStatus();
}

absl::Status ReplicaMeetings::AwaitOthers(const Call& call) {
  while (is_ahead_)
    PIPELOOM_RETURN_IF_ERROR(Attend(call, /*waiting=*/true).status());
  return absl::OkStatus();
}

absl::Status ReplicaMeetings::AverageUnlisted(const Tensors& weights,
                                              bool compare_all) {
  for (const Forum& forum : forums_) {
    Transport& group = forum.group();
    GradientBucket bucket(
        account_, weights,
        compare_all ? weights : Tensors{weights[reductions_ % weights.size()]},
        group.device(), group.size(), options_.sum_in_float32);
    PIPELOOM_RETURN_IF_ERROR(
        streams_.AllReduceInOrder(group, bucket.buffers(), AllRanks(group)));
    bucket.Unpack(1.0 / group.size());
    PIPELOOM_RETURN_IF_ERROR(bucket.Compare(
        " differs between the replicas; list it in its stage's parameters, so "
        "that it starts from replica 0's, or exclude it if it is no weight",
        audit_));
  }
  return absl::OkStatus();
}

absl::Status ReplicaMeetings::CompareLosses(const Call& call,
                                            const Ballot& ballot) {
  return loss_votes_.Judge(call, ballot, [&](Ballot& second) {
    second.votes[kOccasion] = ballot.votes[kOccasion];
    return Meet(call, second);
  });
}

absl::Status ReplicaMeetings::Close(const Call& call) {
  if (forums_.empty() || !call.reduces) return absl::OkStatus();
  Tensors unlisted = account_.Unlisted();
  std::erase_if(unlisted, [&](const at::Tensor& weight) {
    return account_.LeafOf(weight).averaged_by_stage || IsSubclass(weight) ||
           (weight.has_storage() && weight.storage().nbytes() == 0);
  });
  const uint64_t digest = account_.Digest(unlisted);
  const std::optional<uint64_t> agreed =
      std::exchange(unlisted_digest_, digest);
  if (!meets_ && agreed && agreed != digest) {
    return absl::FailedPreconditionError(
        "the weights that no stage lists or wraps have changed since the first "
        "step, and the replicas cannot agree on them again; wrap them, or make "
        "a new executor");
  }
  if (meets_ || !agreed) {
    Ballot ballot;
    const int replica = agreement_.replica;
    ballot.votes[kOccasion].Cast(kClosing, replica);
    CastWeights(account_, unlisted, replica, ballot);
    if (weigher_.is_guess()) ballot.votes[kStillGuesses].Cast(1, replica);
    ballot.votes[kIsExact].Cast(weigher_.is_exact() ? 1 : 0, replica);
    loss_votes_.Cast(call, ballot);
    PIPELOOM_RETURN_IF_ERROR(Meet(call, ballot));

    PIPELOOM_RETURN_IF_ERROR(CompareLosses(call, ballot));
    agree_on_basis_ =
        ballot.votes[kStillGuesses].empty() && !ballot.votes[kIsExact].differ();
    Dissent dissent("replica");
    const char* const what =
        "the weights that their backwards reach and no stage lists, which "
        "should be in its parameters";
    dissent.Check(what, ballot.votes[kNumWeights]);
    dissent.Check(what, ballot.votes[kWeightsDigest], AsDigest);
    PIPELOOM_RETURN_IF_ERROR(dissent.status());
  }
  ++reductions_;
  return unlisted.empty() ? absl::OkStatus()
                          : AverageUnlisted(unlisted, agreed != digest);
}

absl::Status ReplicaMeetings::UniteMetrics(const Call& call,
                                           CallOutcome& outcome) {
  std::set<std::string> keys =
      absl::StrSplit(outcome.Keys(), '\n', absl::SkipEmpty());
  PIPELOOM_RETURN_IF_ERROR(minutes_.Keep(call, [&] {
    for (Forum& forum : forums_) {
      if (Shares(forum.group())) PIPELOOM_RETURN_IF_ERROR(forum.Unite(keys));
    }
    return absl::OkStatus();
  }));
  const std::vector<std::string> others = outcome.Include(keys, call);
  Ballot ballot = SharingBallot(outcome, agreement_.replica);
  PIPELOOM_RETURN_IF_ERROR(Meet(call, ballot));
  if (!ballot.votes[kMetricNames].differ()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "the replicas disagree on the names of what they give to report(), or of "
      "their losses' terms. Between them they have ",
      absl::StrJoin(others, ", "), ", and each must have all"));
}

absl::Status ReplicaMeetings::PrepareSharing(const Call& call,
                                             CallOutcome& outcome) {
  if (!call.training) minutes_.BeginCall();
  Ballot ballot = SharingBallot(outcome, agreement_.replica);
  // Training keeps its evidence for Close(), which may be several steps away.
  if (!call.training) loss_votes_.Cast(call, ballot);
  PIPELOOM_RETURN_IF_ERROR(Meet(call, ballot));
  if (ballot.votes[kMetricNames].differ())
    PIPELOOM_RETURN_IF_ERROR(UniteMetrics(call, outcome));
  if (call.training) return absl::OkStatus();
  if (study_.terms().is_on()) {
    PIPELOOM_RETURN_IF_ERROR(
        study_.terms().CompareReplicas(call, [&](const at::Tensor& tensor) {
          return Average(tensor, /*everywhere=*/false);
        }));
  }
  return CompareLosses(call, ballot);
}

absl::Status ReplicaMeetings::ShareOverWrappers(const at::Tensor& outcome) {
  for (const Forum& forum : forums_) {
    if (&forum.group() != options_.data_parallel.get())
      PIPELOOM_RETURN_IF_ERROR(Sum(forum.group(), outcome));
  }
  return absl::OkStatus();
}

void ReplicaMeetings::Clear() {
  for (Forum& forum : forums_) forum.Clear();
}

}  // namespace pipeloom::internal

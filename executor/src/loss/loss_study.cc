#include "executor/src/loss/loss_study.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "executor/src/loss/basis_of.h"
#include "executor/src/run/layout.h"
#include "executor/src/run/pinned.h"
#include "executor/src/startup/setup.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

bool CountsLabels(const LossShape& shape) {
  return std::ranges::any_of(shape.means, &MeanTerm::over_labels);
}

bool CanTry(const LossCall& seen) {
  return seen.reaches.with_effects == 0 &&
         LossTrial::IsPossible(seen.loss, seen.outputs, seen.watch.value());
}

// The host has waited for the device already, if it has asked anything.
bool StandsAside(const LossCall& seen) {
  return seen.watch.value().branches().BranchOf(seen.loss) &&
         seen.loss.item<double>() == 0;
}

const char* WhyNoTrial(const LossCall& seen, const LossShape& shape) {
  if (seen.reaches.with_effects > 0)
    return "a loss whose own backward runs hooks cannot be tried on more rows";
  if (IsSubclass(seen.loss) || std::ranges::any_of(seen.outputs, IsSubclass))
    return "a loss of DTensors cannot be tried on more rows";
  return !shape.in_stage && seen.watch.value().RecipeOf(seen.loss).is_random
             ? "a loss that draws random numbers cannot be tried on more rows"
             : "a loss that the stage computes cannot be tried on more rows";
}

absl::Status RefuseOpenGraph(const LossCall& seen, const LossShape& shape) {
  return AskForReduction(absl::StrCat("its graph leaves that open, and ",
                                      WhyNoTrial(seen, shape)));
}

absl::Status RefuseFactor(const LossCall& seen, const LossShape& shape) {
  return AskForReduction(absl::StrCat(
      "it is scaled by a number that may come from the batch's size, and ",
      WhyNoTrial(seen, shape), ". If none does, set `constant_factors`"));
}

}  // namespace

LossStudy::LossStudy(const ExecutorOptions& options, int num_microbatches,
                     int num_replicas, Weigher& weigher, Account& account,
                     Audit& audit, c10::Device device)
    : options_(options),
      num_replicas_(num_replicas),
      has_peers_(num_microbatches > 1 || num_replicas > 1),
      weigher_(weigher),
      audit_(audit),
      device_(device),
      terms_(num_replicas, weigher, audit, device),
      examiner_(options.loss, weigher, terms_, account, audit),
      divisors_(num_microbatches, audit),
      guards_(num_replicas, audit) {}

bool LossStudy::DoubtsNumbers(LossShape shape, const LossCall& seen) const {
  // Each of those is held against a count that is known.
  if (terms_.is_on() || !weigher_.is_guess()) {
    std::erase_if(shape.means,
                  [](const MeanTerm& term) { return term.factor.defined(); });
  }
  return internal::DoubtsNumbers(shape, weigher_, seen.microbatch,
                                 seen.outputs);
}

bool LossStudy::HasChanged(const LossCall& seen, const LossShape& shape,
                           bool can_try) {
  // A stage's own operators may well depend on the data, as a router's do.
  Form form = {can_try ? seen.watch.value().RecipeOf(seen.loss).digest : 0,
               shape.scales};
  const Form& first = first_form_ ? *first_form_ : first_form_.emplace(form);
  return form.digest != first.digest ||
         !std::ranges::equal(form.scales, first.scales, [](double a, double b) {
           return std::abs(a - b) <= 1e-9 * std::abs(a);
         });
}

absl::Status LossStudy::CheckWeights(const LossShape& shape, const Call& call) {
  if (shape.weights.empty() || !call.is_split || terms_.is_on())
    return absl::OkStatus();
  Tensors weights;
  for (const at::Tensor& each : shape.weights)
    weights.push_back(NumberOn(device_, each));
  if (first_weights_.empty()) first_weights_ = weights;
  if (first_weights_.size() != weights.size()) return RefuseOtherFactors();
  weights.insert(weights.end(), first_weights_.begin(), first_weights_.end());
  return audit_.Require(at::stack(weights), [](absl::Span<const double> known) {
    for (size_t index = 0, half = known.size() / 2; index < half; ++index) {
      if (HalvesDiffer({known[index], known[half + index]}, 1e-4))
        return RefuseOtherFactors();
    }
    return absl::OkStatus();
  });
}

void LossStudy::Watch(std::optional<OpWatch>& watch, int microbatch,
                      const Call& call) const {
  if (watch) return;
  Tensors shared;
  // Among replicas it could count this one's batch, or all.
  if (call.is_split && num_replicas_ == 1) {
    for (const auto& [name, tensor] : call.microbatch(microbatch).side) {
      if (tensor.defined() && tensor.dim() == 0) shared.push_back(tensor);
    }
  }
  const double rows = count(Basis::kRows, microbatch);
  watch.emplace(options_.constant_factors, rows, state_, std::move(shared));
  const bool may_have_terms = weigher_.is_guess() || terms_.is_used() ||
                              terms_.is_on() ||
                              (!call.training && stage_gives_a_number_);
  if (Watches() && (may_have_terms || num_replicas_ > 1)) {
    watch->WatchMasks(call.microbatch(microbatch),
                      call.microbatch(microbatch > 0 ? 0 : call.active - 1),
                      rows, call.training);
    if (may_have_terms) watch->WatchTerms(call.training);
  }
  if (options_.vouch_for_factor)
    watch->AskAboutFactors(options_.vouch_for_factor);
}

bool LossStudy::Watches() const {
  return options_.reduction == Reduction::kAuto && options_.loss && has_peers_;
}

absl::Status LossStudy::Observe(const LossCall& seen, const Call& call) {
  if (options_.reduction != Reduction::kAuto) return absl::OkStatus();
  if (seen.reaches.of_weights > 0 && !seen.has_asked &&
      weigher_.Peek(seen.microbatch) != 1) {
    return AskForReduction(
        "it runs a backward of its own into weights, and has not asked for "
        "loss_weight");
  }
  if (!has_peers_) return absl::OkStatus();
  const c10::NoGradGuard no_grad;
  const bool has_watched_stage = WatchesStage(call);
  stage_gives_a_number_ =
      seen.watch.value().TakesNumber(seen.loss, seen.outputs);
  has_missed_stage_ = stage_gives_a_number_ && !has_watched_stage;
  if (seen.microbatch >= call.active) return absl::OkStatus();
  PIPELOOM_RETURN_IF_ERROR(guards_.Add(seen, !has_missed_stage_));
  terms_.Read(seen, call);
  PIPELOOM_RETURN_IF_ERROR(call.training ? ObserveTraining(seen, call)
                                         : ObserveEvaluation(seen, call));
  if (!terms_.is_on() && !is_of_rows_)
    PIPELOOM_RETURN_IF_ERROR(CheckDivision(seen, call));
  if (num_replicas_ > 1) KeepForReplicas(seen, call);
  if (!call.training) return absl::OkStatus();
  state_ = seen.watch.value().State();
  // No other rank can end its step before this microbatch's backward.
  return ++losses_seen_ == call.active ? EndCall(call) : absl::OkStatus();
}

void LossStudy::KeepForReplicas(const LossCall& seen, const Call& call) {
  ReplicaEvidence& own = evidence(call);
  // Replicas need not make the same evaluations.
  if (!call.training && seen.microbatch == 0) own = {};
  const Shown shown = std::exchange(shown_, Shown::kAll);
  if (terms_.is_on()) {
    own.is_blank = false;
    return own.AddStatistics(seen);
  }
  if (!call.training && weigher_.is_guess()) {
    const bool has_value = std::isnormal(seen.loss.item<double>());
    own.is_blank &= !has_value && ruled_out_.count() + 1 < ruled_out_.size();
    own.rests_on_trials |= has_value && shown != Shown::kAll;
  }
  own.Add(seen, shown);
}

// A sparse count is 0 or 1 in most pairs of microbatches too, so the trial that
// tells is of one microbatch twice.
absl::Status LossStudy::CheckDivision(const LossCall& seen, const Call& call) {
  const Division division = seen.watch.value().DivisionOf(seen.loss);
  divisors_.AddDivision(seen.microbatch, division);
  const bool is_guess = weigher_.is_guess();
  const bool may_be_sum = is_guess ? !ruled_out_[static_cast<int>(Basis::kSum)]
                                   : weigher_.is_total();
  const bool doubts_mean = division.may_be_floored && weigher_.is_mean();
  if (!doubts_mean && !(division.by_statistic && may_be_sum))
    return absl::OkStatus();
  if (stage_gives_a_number_ || !CanTry(seen)) {
    if (doubts_mean || weigher_.is_total())
      divisors_.AddDivision(seen.microbatch, {at::ones({}, at::kBool)});
    return absl::OkStatus();
  }
  if (!is_guess) return examiner_.TryBeside(seen, Partner::kItself, call);
  return call.training ? absl::OkStatus()
                       : RuleOutByTrial(seen, Partner::kItself, call);
}

bool LossStudy::Recount(const LossCall& seen, const LossShape& shape,
                        const Call& call) {
  const int microbatch = seen.microbatch;
  if (shape.means.empty()) return true;
  const MeanTerm& term = shape.means[0];
  if (term.over_labels)
    weigher_.Recount(term.ignore_index, term.class_weights, call);
  const std::optional<MaskWatch>& masks = seen.watch.value().masks();
  std::optional<MaskRecipe> mask = masks ? MaskOf(term, *masks) : std::nullopt;
  // Labels are cheaper to count, and other replicas know them unasked.
  const Basis like = mask && mask->is_counted ? BasisLike(*mask, weigher_, call)
                                              : Basis::kMask;
  if (like != Basis::kMask) mask.reset();
  // An evaluation's microbatches are all weighed by the same.
  if (masks &&
      (call.training || (mask && !std::exchange(has_learnt_mask_, true))))
    weigher_.LearnMask(std::move(mask), call);
  // A divisor is often kept from being 0.
  const double divisor = DivisorOf(term);
  const bool has_none = count(like, microbatch) == 0;
  const bool is_empty =
      divisor == 0 || (weigher_.has_learnt_mask() && has_none && divisor <= 1);
  if (is_empty && has_none &&
      (call.training || !ruled_out_[static_cast<int>(like)]))
    weigher_.Suppose(like);
  return !is_empty && (weigher_.has_learnt_mask() || !term.factor.defined() ||
                       divisor > 1 || count(Basis::kLabels, microbatch) > 0);
}

void LossStudy::LearnTestedMask(const LossCall& seen, const Call& call) {
  const std::optional<MaskWatch>& masks = seen.watch.value().masks();
  std::optional<MaskRecipe> mask = masks ? masks->FindEmpty() : std::nullopt;
  if (!mask) return;
  const Basis like = BasisLike(*mask, weigher_, call);
  if (like == Basis::kMask) weigher_.LearnMask(std::move(mask), call);
  weigher_.Suppose(like);
}

absl::Status LossStudy::Suspect(const LossCall& seen, LossShape& shape,
                                bool can_try, const Call& call) {
  if (shape.kind == LossShape::Kind::kUnsure) {
    return AskForReduction(
        "it is neither a mean nor plainly a sum over its microbatch");
  }
  const OpWatch& watch = seen.watch.value();
  if (num_replicas_ > 1 && watch.KeepsTable(seen.loss)) {
    return AskForReduction(
        "it looks rows up in a table that it also writes to, and each replica "
        "would fill its own");
  }
  // A graph does not tell a product of weights and constants from one of rows.
  if ((shape.pairs_rows && !seen.has_rows_apart) ||
      watch.last_ranking() >= shape.first_node) {
    return AskForReduction(
        "it compares rows with each other, as a contrastive loss does, and "
        "sees only those of one microbatch, so no reduction gives the whole "
        "batch's loss");
  }
  if (!can_try && (shape.has_factor || watch.HasUnprovenFactor(seen.loss)))
    return RefuseFactor(seen, shape);
  // Where it can be tried, the recipe shows what the host has done.
  // The terms' weigher compares their factors itself.
  const bool has_changed = (can_try || !terms_.is_on() || !call.is_split) &&
                           HasChanged(seen, shape, can_try);
  if (!can_try) PIPELOOM_RETURN_IF_ERROR(CheckWeights(shape, call));
  const bool takes_statistic = watch.last_statistic() >= shape.first_node;
  may_keep_state_ |= has_changed || (takes_statistic && !state_.empty());
  if (has_changed || (weigher_.is_guess() && DoubtsNumbers(shape, seen)) ||
      takes_statistic || (!can_try && watch.last_echo() >= shape.first_node) ||
      (can_try && shape.doubt == Doubt::kNone && !tries_this_step_ &&
       examiner_.IsSuspect(seen, shape, call)))
    shape.doubt = Doubt::kGrave;
  return shape.doubt != Doubt::kGrave || can_try ? absl::OkStatus()
                                                 : RefuseOpenGraph(seen, shape);
}

absl::Status LossStudy::ObserveTraining(const LossCall& seen,
                                        const Call& call) {
  const int microbatch = seen.microbatch;
  LossShape shape = {.is_void = true};
  if (seen.loss.grad_fn()) {
    shape = ReadLoss(seen.loss, seen.first_nodes,
                     call.microbatch(microbatch).targets,
                     seen.watch.value().factors());
  }
  stage_has_a_part_ |= shape.in_stage;
  if (shape.is_void) {
    if (weigher_.awaits_replicas()) LearnTestedMask(seen, call);
    divisors_.Add(microbatch, {});
    // No known divisor tells whether those have stood aside for nothing.
    const bool needs_trial = weigher_.is_total() || has_unknown_count_;
    has_stood_aside_ =
        seen.watch.value().branches().BranchOf(seen.loss).has_value();
    return has_stood_aside_ && !weigher_.is_guess() && needs_trial &&
                   !stage_has_a_part_ && CanTry(seen)
               ? examiner_.TryBeside(seen, Partner::kMadeUp, call)
               : absl::OkStatus();
  }
  trained_twists_.Merge(seen.watch.value().TwistsIn(seen.loss));
  counts_labels_ = CountsLabels(shape);
  most_trained_terms_ = std::max(most_trained_terms_, shape.scales.size());
  const bool is_guess = weigher_.is_guess();
  const bool can_try = !shape.in_stage && CanTry(seen);
  const bool is_empty = is_guess && !Recount(seen, shape, call);
  if (is_empty && !terms_.is_on()) {
    divisors_.Add(microbatch, shape.means);
    // Its other terms need not be empty.
    if (!can_try)
      return shape.has_hidden_term ? RefuseOpenGraph(seen, shape)
                                   : absl::OkStatus();
    if (shape.doubt != Doubt::kNone)
      PIPELOOM_RETURN_IF_ERROR(examiner_.TryIdle(seen));
    return examiner_.TryEmpty(seen, call);
  }
  if (std::exchange(has_stood_aside_, false) && can_try &&
      shape.kind == LossShape::Kind::kSum)
    shape.doubt = Doubt::kGrave;
  if (can_try && terms_.has_loose_part()) {
    shape.doubt = Doubt::kGrave;
    terms_.VouchForLoosePart();
  }
  PIPELOOM_RETURN_IF_ERROR(Suspect(seen, shape, can_try, call));
  const bool needs_trial = can_try && shape.doubt != Doubt::kNone;
  // A divisor that cannot be seen may come to matter, as when padding starts.
  const bool is_blind =
      is_of_rows_ ||
      (examiner_.kind() == LossShape::Kind::kMean && shape.means.empty());
  tries_this_step_ |= needs_trial || is_blind;
  std::optional<TrialResult> beside_earlier;
  if (is_guess && needs_trial) {
    is_of_rows_ = !terms_.is_on() && examiner_.AveragesRows(seen, shape, call);
    // Those have shown nothing alone, as where a mask is empty, or are on other
    // replicas.
    if (losses_seen_ > 0 || weigher_.is_lone()) {
      PIPELOOM_ASSIGN_OR_RETURN(beside_earlier,
                                examiner_.Try(seen, Partner::kPrevious, call));
    }
    PIPELOOM_RETURN_IF_ERROR(examiner_.TryAlone(seen, call));
    if (!examiner_.kind())
      return weigher_.Peek(microbatch) == 0 && !terms_.is_on()
                 ? examiner_.TryIdle(seen)
                 : absl::OkStatus();
  }
  shape.kind = examiner_.kind().value_or(shape.kind);
  if (shape.kind == LossShape::Kind::kSum)
    PIPELOOM_RETURN_IF_ERROR(terms_.Abandon());
  if (num_replicas_ > 1 && shape.kind == LossShape::Kind::kSum &&
      (shape.may_divide_by_count || !shape.means.empty())) {
    return AskForReduction(
        "it is a sum that may be over a number that counts this replica's "
        "batch, for "
        "which \"sum\" is right, or all replicas', for which \"total\" is");
  }
  if (is_guess) {
    const auto [basis, is_exact] = BasisOf(shape, weigher_, microbatch, call);
    if (!is_empty)
      weigher_.Settle(is_of_rows_ ? Basis::kRows : basis,
                      is_exact && !is_of_rows_);
    has_unknown_count_ =
        needs_trial && HasUnknownCount(shape, seen.watch.value().masks());
    evidence(call).rests_on_trials =
        needs_trial &&
        (shape.means.size() != 1 || !is_exact || has_unknown_count_);
    if (beside_earlier)
      PIPELOOM_RETURN_IF_ERROR(examiner_.Judge(*beside_earlier));
  } else if (can_try && tries_this_step_) {
    if (may_keep_state_) PIPELOOM_RETURN_IF_ERROR(examiner_.TryAgain());
    PIPELOOM_RETURN_IF_ERROR(
        examiner_.TryBeside(seen, Partner::kPrevious, call));
  } else if ((shape.kind == LossShape::Kind::kSum) != weigher_.is_total()) {
    return AskForReduction(
        "it is a sum in some microbatches and not in others");
  }
  if (weigher_.is_mean()) {
    if (shape.has_hidden_term || has_unknown_count_) shown_ = Shown::kNothing;
    if (is_of_rows_) shown_ = Shown::kLoop;
    if (shown_ == Shown::kAll && shape.means.size() == 1)
      outline_of_one_mean_ = seen.watch.value().RecipeOf(seen.loss).outline;
    fits_by_chance_ |= MayFitByChance(shape, weigher_, call);
    // The rows stand in for a divisor that cannot be seen.
    if (is_of_rows_ || shape.means.empty()) {
      shape.means = {
          {.count = count(Basis::kRows, microbatch), .is_assumed = true}};
    }
    divisors_.Add(microbatch, std::move(shape.means));
  }
  return absl::OkStatus();
}

bool LossStudy::BasesAgree(const Call& call) const {
  const auto share = [&](Basis basis, int index) {
    if (basis == Basis::kSum) return 1.0;
    const double total = weigher_.totals()[static_cast<int>(basis)];
    return total > 0 ? count(basis, index) / total : 0;
  };
  if (ruled_out_.count() + 1 == ruled_out_.size()) return true;
  // Among replicas a lone microbatch's sum and mean count differently.
  if (num_replicas_ > 1 && !ruled_out_[static_cast<int>(Basis::kSum)])
    return false;
  for (const Basis basis : kLikeliest) {
    if (ruled_out_[static_cast<int>(basis)]) continue;
    for (int index = 0; index < call.active; ++index) {
      if (!IsNear(share(basis, index), share(weigher_.basis(), index), 1e-9))
        return false;
    }
  }
  return true;
}

absl::Status LossStudy::RuleOut(Bases bases, const std::string& why) {
  if (!weigher_.is_guess()) return absl::OkStatus();
  ruled_out_ |= bases;
  for (const Basis basis : kLikeliest) {
    if (ruled_out_[static_cast<int>(basis)]) continue;
    weigher_.Suppose(basis);
    return absl::OkStatus();
  }
  return AskForReduction(why);
}

absl::StatusOr<bool> LossStudy::ReadEvaluation(const LossCall& seen,
                                               std::optional<LossShape> shape,
                                               bool can_try, const Call& call) {
  const int microbatch = seen.microbatch;
  if (!shape) return false;
  if (!weigher_.is_guess()) {
    // Training need not have had the same terms.
    if ((shape->kind == LossShape::Kind::kSum) != weigher_.is_total() ||
        (can_try && DoubtsNumbers(*shape, seen)))
      return false;
  } else if (!Recount(seen, *shape, call)) {
    return true;
  } else if (shape->has_factor || DoubtsNumbers(*shape, seen) ||
             seen.watch.value().DivisionOf(seen.loss).follows_zero) {
    return false;
  } else if (ruled_out_.count() + 1 < ruled_out_.size()) {
    const Basis basis = BasisOf(*shape, weigher_, microbatch, call).first;
    PIPELOOM_RETURN_IF_ERROR(
        RuleOut(Bases().set().reset(static_cast<int>(basis)),
                "earlier evaluations fit other weights"));
  }
  divisors_.Add(microbatch, std::move(shape->means));
  return true;
}

bool LossStudy::IsAnotherLoss(const LossShape& shape) const {
  return (shape.kind == LossShape::Kind::kSum) != weigher_.is_total() ||
         (counts_labels_ && !CountsLabels(shape));
}

absl::Status LossStudy::CheckBranch(const LossCall& seen,
                                    const std::optional<LossShape>& shape,
                                    bool can_try, const Call& call) {
  if (has_missed_stage_) return absl::OkStatus();
  if (!can_try && !shape) {
    divisors_.Add(seen.microbatch, {});
    return absl::OkStatus();
  }
  LossShape form;
  if (!can_try) form.scales.assign(shape.value().means.size(), 1);
  if (!HasChanged(seen, form, can_try)) return absl::OkStatus();
  if (!can_try)
    return AskForReduction("it has other terms in some microbatches");
  return weigher_.is_guess()
             ? RuleOutByTrial(seen, Partner::kMadeUp, call)
             : examiner_.TryBeside(seen, Partner::kMadeUp, call);
}

absl::Status LossStudy::ObserveTerms(const LossCall& seen,
                                     const std::optional<LossShape>& shape,
                                     bool can_try, const Call& call) {
  // Metrics are still weighed like the first term.
  PIPELOOM_ASSIGN_OR_RETURN(const bool is_read,
                            ReadEvaluation(seen, shape, can_try, call));
  const bool is_guess = weigher_.is_guess();
  if (!can_try) {
    is_unread_ |= is_guess && (shape ? !is_read : terms_.has_loose_part());
    return absl::OkStatus();
  }
  const bool is_new = is_guess && !has_evaluated_a_pair_;
  has_evaluated_a_pair_ |= is_guess && seen.microbatch > 0;
  if (!HasChanged(seen, {}, can_try) && is_read && !is_new &&
      !terms_.has_loose_part())
    return absl::OkStatus();
  terms_.VouchForLoosePart();
  return examiner_.TryBeside(seen, Partner::kPrevious, call);
}

absl::Status LossStudy::ObserveEvaluation(const LossCall& seen,
                                          const Call& call) {
  std::optional<LossShape> shape = seen.watch.value().ShapeOf(seen.loss);
  const bool can_try = !stage_gives_a_number_ && CanTry(seen);
  if (!can_try && seen.watch.value().HasUnprovenFactor(seen.loss))
    return RefuseFactor(seen, {.in_stage = stage_gives_a_number_});
  // Training has shown that its own twists are of weights alone.
  const Twists twists = seen.watch.value().TwistsIn(seen.loss);
  if (!can_try && twists.is_curved && !trained_twists_.is_curved) {
    return AskForReduction(
        "in this evaluation it passes a mean through a curve, such as a root");
  }
  if (!can_try && twists.has_sum && !trained_twists_.has_sum &&
      !weigher_.is_guess())
    return AskForReduction("in this evaluation it adds a sum to a mean");
  if (terms_.is_on()) return ObserveTerms(seen, shape, can_try, call);
  if (is_of_rows_ && can_try) {
    shown_ = Shown::kLoop;
    return examiner_.TryBeside(seen, Partner::kPrevious, call);
  }
  // A mean often stands aside for `output.sum() * 0` where it would be empty.
  if (shape && shape->kind == LossShape::Kind::kSum &&
      (weigher_.is_guess() || !weigher_.is_total()) &&
      seen.loss.item<double>() == 0) {
    divisors_.Add(seen.microbatch, {});
    return CheckBranch(seen, std::nullopt, can_try, call);
  }
  const bool is_first_read = shape && !std::exchange(has_read_one_, true);
  const bool seems_sum = shape && shape->kind == LossShape::Kind::kSum;
  // It may be one of means, as over a stack of predictions.
  if (is_first_read && seems_sum && can_try && !weigher_.is_total())
    sums_means_ = examiner_.IsMean(seen, call);
  if (seems_sum && sums_means_) shape.reset();
  if (is_first_read && shape && !weigher_.is_guess() && IsAnotherLoss(*shape)) {
    weigher_.Unsettle(call);
    ruled_out_.reset();
  }
  PIPELOOM_RETURN_IF_ERROR(RuleOut({}, "earlier evaluations fit no weights"));
  PIPELOOM_ASSIGN_OR_RETURN(const bool is_read,
                            ReadEvaluation(seen, shape, can_try, call));
  if (!is_read && weigher_.is_mean() && (can_try || weigher_.is_guess()) &&
      !StandsAside(seen)) {
    const bool is_as_trained =
        outline_of_one_mean_ == seen.watch.value().RecipeOf(seen.loss).outline;
    shown_ = is_as_trained ? Shown::kOneDivisor : Shown::kNothing;
  }
  PIPELOOM_RETURN_IF_ERROR(CheckBranch(seen, shape, can_try, call));
  if (!is_read && !can_try && (fits_by_chance_ || terms_.is_used())) {
    return AskForReduction(
        "in training it divides by something of the data, and an evaluation's "
        "operators do not show by how much");
  }
  has_left_one_unread_ |= !is_read;
  if (!weigher_.is_guess()) {
    if (!is_read && !can_try && terms_.CountOfBatch() > most_trained_terms_) {
      return AskForReduction(
          "this evaluation has a term that training has not shown, and its "
          "operators do not show what that divides by");
    }
    return has_left_one_unread_ && can_try
               ? examiner_.TryBeside(seen, Partner::kPrevious, call)
               : absl::OkStatus();
  }
  is_unread_ |= !is_read && !can_try;
  // The first pair also shows a loss that couples its rows.
  if (!can_try || (!has_left_one_unread_ && has_evaluated_a_pair_) ||
      (call.active == 1 && BasesAgree(call)))
    return absl::OkStatus();
  return RuleOutByTrial(seen, Partner::kPrevious, call);
}

absl::Status LossStudy::RuleOutByTrial(const LossCall& seen, Partner partner,
                                       const Call& call) {
  PIPELOOM_ASSIGN_OR_RETURN(const LossExaminer::Refutation found,
                            examiner_.Refute(seen, partner, call));
  has_evaluated_a_pair_ |= found.is_of_a_pair;
  // Rounding refutes no last basis.
  const bool is_last = (found.refuted | ruled_out_).all();
  return RuleOut(is_last ? found.refuted & ~found.nearly : found.refuted,
                 found.why);
}

absl::Status LossStudy::EndCall(const Call& call) {
  PIPELOOM_RETURN_IF_ERROR(guards_.EndCall(
      weigher_.is_total() ||
      (call.training && weigher_.is_guess() && !terms_.is_on())));
  evidence(call).EndCall(weigher_);
  examiner_.EndCall();
  first_form_.reset();
  first_weights_.clear();
  state_.clear();
  // State shows only between two microbatches that are both tried.
  tries_this_step_ = std::exchange(may_keep_state_, false);
  losses_seen_ = 0;
  has_left_one_unread_ = false;
  has_read_one_ = sums_means_ = has_learnt_mask_ = has_stood_aside_ = false;
  if (terms_.is_on() || !weigher_.is_mean()) divisors_.DropTerms();
  if (divisors_.most_terms() > 0) weigher_.SetTerms(divisors_.most_terms());
  // A replica whose one term divides by the very count need not wait to know.
  return divisors_.Compare(
      {.on_host = weigher_.counts(),
       .on_device =
           weigher_.on_device() ? weigher_.device_counts() : at::Tensor(),
       .are_exact = weigher_.is_exact() && num_replicas_ > 1,
       .wants_ratio = weigher_.replicas_compare()});
}

absl::Status LossStudy::EndEvaluation(const Call& call) {
  const bool weights_matter = call.active > 1 || SharesOverReplicas(options_);
  if (std::exchange(is_unread_, false) && weights_matter) {
    return AskForReduction(
        "it cannot be tried on more rows, and this evaluation, whose loss no "
        "training has shown, has no plain mean or sum");
  }
  return EndCall(call);
}

}  // namespace pipeloom::internal

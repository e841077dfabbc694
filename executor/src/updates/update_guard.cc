#include "executor/src/updates/update_guard.h"

#include <ATen/record_function.h>

#include <algorithm>
#include <bit>
#include <iterator>
#include <mutex>
#include <utility>
#include <vector>

#include "executor/src/operators/operator_tap.h"
#include "executor/src/run/layout.h"
#include "executor/src/startup/setup.h"
#include "executor/src/updates/lost_writes.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {

struct Interlude {
  // The next call may come from another thread than the one that is watched.
  // The watch calls Python, whose garbage collector may end an executor.
  std::recursive_mutex mutex;
  std::optional<GradientSamples> samples;
  std::optional<StatisticWatch> watch;
  std::unique_ptr<ChoiceWatch> choices;
  std::optional<LostWrites> lost_writes;
  // The step has left each replica its own gradients.
  bool is_unreduced = false;
};

namespace {

// The most steps of an accumulation that are watched in a row.
constexpr int kMostStepsWatched = 64;

// After so many that have nothing to do with the weights, the trainer is taken
// to be at other work, such as rollouts, which a tap would slow down.
constexpr int kMostIdleOperators = 8192;

// A static executor outlasts the main thread's relay.
thread_local bool relay_is_gone = false;

// Shows a thread's operators to the interludes of all its executors.
class Relay {
 public:
  static Relay& OfThisThread() {
    // The thread's callbacks are made first, and so outlive the tap.
    at::hasThreadLocalCallbacks();
    thread_local Relay relay;
    return relay;
  }

  ~Relay() { relay_is_gone = true; }

  void Add(const std::shared_ptr<Interlude>& interlude) {
    interludes_.push_back(interlude);
  }

  // Calls `visit` on each that is not over.
  template <typename Visit>
  void ForEach(Visit visit) const {
    for (const std::weak_ptr<Interlude>& each : std::vector(interludes_)) {
      if (const std::shared_ptr<Interlude> interlude = each.lock()) {
        const std::lock_guard lock(interlude->mutex);
        visit(*interlude);
      }
    }
  }

  void AddPauses(int count) {
    pauses_ += count;
    std::erase_if(interludes_, [](const auto& each) { return each.expired(); });
    Switch(tap_, *this, &Interlude::choices);
    idle_operators_ = 0;
    Switch(shard_tap_, shards_, &Interlude::lost_writes);
  }

  // A DTensor's operators come down to those of its parts.
  static bool LooksInto(const OperatorCall& op) {
    return std::ranges::any_of(op.tensors(), IsSubclass);
  }
  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs) {
    bool is_idle = true;
    ForEach([&](Interlude& each) {
      if (each.watch) each.watch->See(op, outputs);
      if ((each.choices && each.choices->See(op, outputs)) || each.watch)
        is_idle = false;
    });
    if (is_idle && ++idle_operators_ == kMostIdleOperators) tap_->Switch(false);
  }

  void Trust(bool trusts) const {
    bool is_watched = false;
    ForEach([&](Interlude& each) { is_watched |= each.watch.has_value(); });
    if (tap_ && !is_watched)
      tap_->Switch(!trusts && idle_operators_ < kMostIdleOperators);
  }

 private:
  // It sees a subclass's operators from outside.
  struct OfShards {
    static bool LooksInto(const OperatorCall&) { return false; }
    void See(const OperatorCall& op,
             const std::vector<c10::IValue>& outputs) const {
      if (op.tensors().empty() || !IsSubclass(op.tensors()[0])) return;
      relay.ForEach([&](Interlude& each) {
        if (each.lost_writes) each.lost_writes->See(op, outputs);
      });
    }

    const Relay& relay;
  };

  // A tap is on between calls, if some interlude has the `part` that needs it.
  template <typename Watch, typename Part>
  void Switch(std::optional<OperatorTap<Watch>>& tap, Watch& watch,
              Part Interlude::* part) {
    const bool is_needed =
        std::ranges::any_of(interludes_, [&](const auto& each) {
          const std::shared_ptr<Interlude> interlude = each.lock();
          return interlude && (*interlude).*part;
        });
    if (!is_needed || pauses_ > 0) {
      tap.reset();
    } else if (!tap) {
      tap.emplace(watch);
    }
  }

  std::vector<std::weak_ptr<Interlude>> interludes_;
  int pauses_ = 0;
  int idle_operators_ = 0;
  OfShards shards_ = {*this};
  std::optional<OperatorTap<Relay>> tap_;
  std::optional<OperatorTap<OfShards>> shard_tap_;
};

void Protect(absl::Span<const Stage> stages, StatisticWatch& watch) {
  for (const Stage& stage : stages) {
    for (const at::Tensor& each : stage.parameters) watch.Protect(each);
    for (const at::Tensor& each : stage.buffers) watch.Protect(each);
  }
}

absl::Status RefuseUnreduced() {
  return absl::FailedPreconditionError(
      "the latest step had `reduce_gradients` off, so each replica would "
      "update by its own gradients; turn it on for the last step before "
      "each update, or turn `check_updates` off");
}

}  // namespace

UpdateGuard::Pause::Pause() {
  if (!relay_is_gone) Relay::OfThisThread().AddPauses(1);
}

UpdateGuard::Pause::~Pause() {
  if (!relay_is_gone) Relay::OfThisThread().AddPauses(-1);
}

absl::Status UpdateGuard::BeginCall(bool training, Audit& audit) {
  PIPELOOM_RETURN_IF_ERROR(Verdict(/*is_over=*/training));
  reaction_.reset();
  if (!interlude_) return absl::OkStatus();
  const std::shared_ptr<Interlude> interlude = interlude_;
  if (training) interlude_.reset();
  const std::lock_guard lock(interlude->mutex);
  if (training && interlude->watch) {
    Conclude(*interlude->watch);
    if (interlude->watch->HasKept()) {
      earlier_.emplace(*interlude->watch);
      patience_ = std::max(patience_, 1);
    }
  }
  if (training) choices_ = std::move(interlude->choices);
  auto samples = std::exchange(interlude->samples, std::nullopt);
  return samples ? samples->Compare(audit, rescaling_) : absl::OkStatus();
}

void UpdateGuard::Conclude(const StatisticWatch& watch) {
  // Nothing tells a log of each layer's norm from a sum that Python clips by.
  if (const CodePlace place = watch.ReadNorms();
      place && !std::exchange(knows_of_norm_, true)) {
    TORCH_WARN(*place,
               ", the host has read norms of this rank's gradients. They do "
               "not add up to the model's. To log that or to clip by it, give "
               "the step `max_grad_norm`, which may be infinite, and read its "
               "`grad_norm`");
  }
  const std::optional<double> factor = watch.HostFactor();
  // A search for NaNs ends at the first.
  const bool may_react = host_has_looked_ || watch.host_has_looked();
  if (may_react && factor && host_factor_)
    reaction_ = {host_factor_->step, *factor / host_factor_->factor};
  if (factor > 0) host_factor_ = {step_, *factor};
  if (!watch.has_seen_update() && !watch.host_has_looked()) return;
  host_has_looked_ = watch.host_has_looked();
  patience_ = host_has_looked_ ? kMostStepsWatched : 0;
}

void UpdateGuard::EndStep(const Call& call, const Leftovers& leftovers,
                          absl::Span<const Stage> stages) {
  step_ = call.step;
  const std::vector<c10::Storage> kept = leftovers.Kept();
  const bool has_replicas = !ReplicaGridOf(options_).empty();
  const std::vector<c10::Storage> tallies =
      has_replicas ? leftovers.Tallies() : std::vector<c10::Storage>();
  const bool has_left_any = !kept.empty() || !tallies.empty();
  const bool has_norm = call.options.max_grad_norm.has_value();
  knows_of_norm_ |= has_norm;
  Tensors weights = account_.AllWeights();
  std::vector<ChoiceWatch::Weight> parts;
  for (const at::Tensor& each : weights) {
    parts.push_back(
        {each.unsafeGetTensorImpl(), account_.Values(each),
         each.requires_grad() ? account_.Gradient(each) : at::Tensor()});
  }
  Tensors sharded;
  std::ranges::copy_if(weights, std::back_inserter(sharded), IsSubclass);
  std::erase_if(weights,
                [](const auto& each) { return !each.requires_grad(); });
  // The trainer may not think of these as the model's.
  Tensors guests = has_norm ? weights : Tensors();
  std::erase_if(guests, [&](const at::Tensor& each) {
    return (account_.IsListed(each) && !account_.LeafOf(each).is_of_loss) ||
           !account_.Gradient(each).defined();
  });
  if (std::has_single_bit(++steps_) || guests.size() > most_guests_ ||
      has_left_any)
    patience_ = kMostStepsWatched;
  most_guests_ = std::max(most_guests_, guests.size());
  if (!choices_) choices_ = std::make_unique<ChoiceWatch>(options_);
  choices_->Begin(parts, /*is_alone=*/patience_ == 0);
  interlude_ = std::make_shared<Interlude>();
  interlude_->choices = std::move(choices_);
  interlude_->is_unreduced = !call.options.reduce_gradients && has_replicas;
  if (!sharded.empty() && options_.sharded.local_part)
    interlude_->lost_writes.emplace(std::move(sharded), options_);
  interlude_->samples.emplace(account_, weights, step_, streams_);
  if (patience_ > 0) {
    --patience_;
    Tensors gradients;
    for (at::Tensor& weight : weights) {
      gradients.push_back(account_.Gradient(weight));
      weight = account_.Values(weight);
    }
    interlude_->watch.emplace(weights, gradients, options_);
    if (earlier_) interlude_->watch->Inherit(*earlier_);
    earlier_.reset();
    for (const c10::Storage& memory : kept)
      interlude_->watch->Distrust(memory, StatisticWatch::Share::kMicrobatch);
    for (const c10::Storage& memory : tallies)
      interlude_->watch->Distrust(memory, StatisticWatch::Share::kReplica);
    if (has_left_any) Protect(stages, *interlude_->watch);
    for (const at::Tensor& weight : guests)
      interlude_->watch->Expect(account_.Gradient(weight),
                                account_.NameOf(weight));
  }
  Relay::OfThisThread().Add(interlude_);
}

absl::Status UpdateGuard::Verdict(bool is_over) const {
  if (!interlude_) return absl::OkStatus();
  const std::lock_guard lock(interlude_->mutex);
  if (interlude_->lost_writes)
    PIPELOOM_RETURN_IF_ERROR(interlude_->lost_writes->Verdict());
  if (interlude_->watch)
    PIPELOOM_RETURN_IF_ERROR(interlude_->watch->Verdict(is_over));
  if (interlude_->is_unreduced && interlude_->choices->has_seen_update())
    return RefuseUnreduced();
  return interlude_->choices->Verdict(is_over);
}

void UpdateGuard::Trust(bool trusts) { Relay::OfThisThread().Trust(trusts); }

absl::StatusOr<bool> UpdateGuard::BeforeUpdate(const Tensors& gradients) {
  const at::RecordFunctionGuard unseen(false);
  absl::Status verdict;
  bool are_ours = false;
  Relay::OfThisThread().ForEach([&](Interlude& each) {
    if (each.samples && each.samples->TakeAgainIfAmong(gradients) &&
        each.is_unreduced) {
      verdict.Update(RefuseUnreduced());
    }
    if (each.lost_writes) verdict.Update(each.lost_writes->Verdict());
    if (each.watch) {
      are_ours |= each.watch->Apply(gradients);
      verdict.Update(each.watch->Verdict(/*is_over=*/false));
    }
    if (each.choices) {
      each.choices->Apply(gradients);
      verdict.Update(each.choices->Verdict(/*is_over=*/false));
    }
  });
  PIPELOOM_RETURN_IF_ERROR(verdict);
  return are_ours;
}

}  // namespace pipeloom::internal

#include "executor/src/gradients/account.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "executor/src/autograd/backward_pass.h"
#include "executor/src/run/layout.h"
#include "executor/src/run/random_numbers.h"
#include "pipeloom/executor/catch.h"

namespace pipeloom::internal {
namespace {

bool IsWeight(const Leaf& leaf) { return leaf.role == Leaf::Role::kWeight; }

}  // namespace

bool IsShort(c10::ScalarType type) {
  return type == at::kBFloat16 || type == at::kHalf;
}

Leaf Describe(const at::Tensor& tensor, Leaf leaf,
              const ExecutorOptions& options) {
  leaf.has_own_gradient = options.gradient_of != nullptr;
  if (options.describe_leaf) options.describe_leaf(tensor, leaf);
  return leaf;
}

Account::Account(const Schedule& schedule, const std::vector<Stage>& stages,
                 const ExecutorOptions& options, const TiedStages& tied,
                 bool checks_hooks)
    : schedule_(schedule),
      stages_(stages),
      options_(options),
      tied_(tied),
      checks_hooks_(checks_hooks) {
  List();
}

template <typename Drop>
void Account::Forget(Drop drop) {
  if (std::erase_if(entries_, drop) == 0) return;
  by_tensor_.clear();
  for (Entry& entry : entries_)
    by_tensor_[entry.tensor._unsafe_get_target()] = &entry;
}

Account::Entry& Account::Add(const at::Tensor& tensor, Leaf leaf, int stage) {
  Entry& entry = entries_.emplace_back(
      Entry{.tensor = WeakTensor(tensor.getIntrusivePtr()),
            .leaf = Describe(tensor, std::move(leaf), options_),
            .stage = stage});
  by_tensor_[tensor.unsafeGetTensorImpl()] = &entry;
  return entry;
}

void Account::List() {
  Forget([](const Entry& entry) { return entry.listed; });
  std::vector<Stage> weights_only;
  others_.clear();
  for (const Stage& stage : stages_) {
    const auto list = [&](const at::Tensor& tensor, std::string name) {
      const auto known = by_tensor_.find(tensor.unsafeGetTensorImpl());
      Entry& entry =
          known != by_tensor_.end()
              ? *known->second
              : Add(tensor,
                    {.name = std::move(name),
                     .averaged_by_stage = stage.reduce_grad != nullptr},
                    stage.index);
      entry.listed = true;
      return IsWeight(entry.leaf);
    };
    Stage& kept = weights_only.emplace_back(
        Stage{.index = stage.index, .tied = stage.tied});
    for (const auto& [name, copy] : stage.tied) {
      list(copy, absl::StrCat("\"", name, "\""));
      by_tensor_.at(copy.unsafeGetTensorImpl())->tied = true;
    }
    for (int index = 0; index < stage.parameters.size(); ++index) {
      const at::Tensor& tensor = stage.parameters[index];
      (list(tensor, absl::StrCat(index)) ? kept.parameters : others_)
          .push_back(tensor);
    }
  }
  listed_ = SortWeights(schedule_, options_.transport->rank(), weights_only,
                        tied_, options_.shard_groups);
}

Tensors Account::Unlisted() const {
  Tensors weights;
  for (const Entry& entry : entries_) {
    if (entry.listed || !IsWeight(entry.leaf)) continue;
    if (at::Tensor weight = entry.Lock(); weight.defined())
      weights.push_back(std::move(weight));
  }
  return weights;
}

Tensors Account::AllWeights() const {
  Tensors weights = Unlisted();
  weights.insert(weights.begin(), listed_.all.begin(), listed_.all.end());
  return weights;
}

const Account::Entry& Account::At(const at::Tensor& tensor) const {
  return *by_tensor_.at(tensor.unsafeGetTensorImpl());
}

const Leaf& Account::LeafOf(const at::Tensor& weight) const {
  return At(weight).leaf;
}
int Account::StageOf(const at::Tensor& weight) const {
  return At(weight).stage;
}
bool Account::WasReached(const at::Tensor& weight) const {
  return At(weight).action != 0;
}
bool Account::IsReused(const at::Tensor& weight) const {
  const auto found = uses_.find(weight.unsafeGetTensorImpl());
  return found != uses_.end() && found->second > 1;
}
void Account::CountUses(const Tensors& outputs) {
  ForEachUseOfALeaf(outputs, [&](const at::Tensor& leaf) {
    ++uses_[leaf.unsafeGetTensorImpl()];
  });
}
bool Account::IsListed(const at::Tensor& tensor) const {
  const auto found = by_tensor_.find(tensor.unsafeGetTensorImpl());
  return found != by_tensor_.end() && found->second->listed;
}

std::string Account::NameOf(const at::Tensor& weight) const {
  const Entry& entry = At(weight);
  TensorSpec spec = SpecOf(weight);
  spec.requires_grad = false;
  return absl::StrCat(entry.leaf.name.empty()
                          ? absl::StrCat("an unlisted ", ToString(spec))
                          : absl::StrCat("weight ", entry.leaf.name),
                      " of stage ", entry.stage);
}

uint64_t Account::Digest(const Tensors& weights) const {
  uint64_t digest = 0;
  for (const at::Tensor& weight : weights) {
    digest = MixSeed({digest, static_cast<uint64_t>(weight.numel()),
                      weight.requires_grad() ? 1U : 0U,
                      static_cast<uint64_t>(weight.scalar_type()),
                      static_cast<uint64_t>(GradientType(weight))});
  }
  return digest;
}

at::Tensor Account::Values(const at::Tensor& weight) const {
  return IsSubclass(weight) && options_.sharded.local_part
             ? options_.sharded.local_part(weight)
             : weight;
}

at::Tensor Account::Home(const Entry& entry, const at::Tensor& tensor) const {
  return entry.leaf.has_own_gradient && tensor.requires_grad()
             ? Values(options_.gradient_of(tensor))
             : at::Tensor();
}

at::Tensor Account::Gradient(const at::Tensor& weight) const {
  const at::Tensor home = Home(At(weight), weight);
  return home.defined() ? home : Values(weight.grad());
}

c10::ScalarType Account::GradientType(const at::Tensor& weight) const {
  const at::Tensor home = Home(At(weight), weight);
  if (home.defined()) return home.scalar_type();
  return weight.requires_grad()
             ? weight.grad_dtype().value_or(weight.scalar_type())
             : weight.scalar_type();
}

at::Tensor Account::DenseGradient(const at::Tensor& weight) const {
  at::Tensor gradient = Gradient(weight);
  if (gradient.defined() && !gradient.is_sparse()) return gradient;
  weight.mutable_grad() = gradient.defined()
                              ? gradient.to_dense()
                              : at::zeros_like(weight, GradientType(weight));
  return Values(weight.grad());
}

void Account::Scale(const Entry& entry, const at::Tensor& tensor,
                    bool divide) const {
  if (divisor_ == 1) return;
  const at::Tensor own = Values(tensor.grad());
  const at::Tensor home = Home(entry, tensor);
  for (const at::Tensor& gradient :
       {own, home.is_same(own) ? at::Tensor() : home}) {
    if (!gradient.defined()) continue;
    divide ? gradient.div_(divisor_) : gradient.mul_(divisor_);
  }
}

// What earlier steps have left must not be divided again.
void Account::Begin(Entry& entry, const at::Tensor& tensor) {
  if (std::exchange(entry.step, step_) == step_) return;
  entry.keeps_tensor = tensor.grad().defined();
  Scale(entry, tensor, /*divide=*/false);
}

void Account::BeginStep(const Call& call, double divisor) {
  Forget([](const Entry& entry) { return entry.tensor.expired(); });
  ++step_;
  first_action_ = action_ + 1;
  divisor_ = divisor;
  most_sum_bytes_ = 0;
  batch_leaves_.clear();
  for (const Batch& batch : call.microbatches) {
    ForEachTensor(batch, [&](const at::Tensor& tensor) {
      if (!tensor.defined() || !tensor.requires_grad()) return;
      batch_leaves_.push_back(tensor.is_view() ? at::Tensor(tensor._base())
                                               : tensor);
    });
  }
  for (Entry& entry : entries_) {
    entry.sealed = false;
    if (entry.listed) Begin(entry, entry.Lock());
  }
}

void Account::BeginAction(int stage, bool is_last) {
  ++action_;
  stage_ = stage;
  is_last_ = is_last;
}

absl::Status Account::EndAction() {
  hook_guards_.clear();
  if (is_last_) {
    for (Entry& entry : entries_) {
      if (entry.open_for == stage_) Settle(entry);
    }
  }
  return fault_;
}

Account::Shield::Shield(Account& account) : account_(account) {
  account.shield_ = this;
}

// Backwards, for a leaf that was reached twice.
Account::Shield::~Shield() {
  account_.shield_ = nullptr;
  for (auto each = kept_.rbegin(); each != kept_.rend(); ++each)
    each->first.mutable_grad() = each->second;
}

void Account::Reach(const at::Tensor& leaf, bool hooked) noexcept {
  const std::lock_guard lock(mutex_);
  if (shield_ != nullptr) {
    shield_->kept_.emplace_back(leaf, std::exchange(leaf.mutable_grad(), {}));
    return;
  }
  fault_.Update(Catching([&] {
    Admit(leaf, hooked);
    return absl::OkStatus();
  }));
}

void Account::Admit(const at::Tensor& leaf, bool hooked) {
  const c10::NoGradGuard no_grad;
  Entry* known = nullptr;
  if (const auto found = by_tensor_.find(leaf.unsafeGetTensorImpl());
      found != by_tensor_.end()) {
    known = found->second;
  } else {
    const bool is_data = std::ranges::any_of(
        batch_leaves_,
        [&](const at::Tensor& each) { return each.is_same(leaf); });
    known =
        &Add(leaf, {.role = is_data ? Leaf::Role::kData : Leaf::Role::kWeight},
             stage_);
  }
  Entry& entry = *known;
  if (hooked || entry.leaf.has_own_gradient) ++reaches_.with_effects;
  const int64_t earlier = std::exchange(entry.action, action_);
  // Backwards within a backward, as of reentrant checkpoints, hide their uses.
  if (earlier == action_ && step_ == 1) uses_[leaf.unsafeGetTensorImpl()] += 2;
  if (earlier == action_) return;
  if (entry.listed || earlier != 0) {
    ++reaches_.of_weights;
    if (checks_hooks_ && IsWeight(entry.leaf) && HookGuard::IsNeeded(leaf))
      hook_guards_.emplace_back(leaf, NameOf(leaf), is_last_);
  }
  const int64_t version = std::exchange(entry.version, leaf._version());
  TORCH_CHECK(!hooked || !IsWeight(entry.leaf) || earlier < first_action_ ||
                  version == entry.version || leaf.grad().defined() ||
                  entry.leaf.has_own_gradient,
              "a hook has changed ", NameOf(leaf),
              " between two microbatches, ",
              "as an optimiser in the backward does; update it after the step");
  TORCH_CHECK(!entry.sealed, NameOf(leaf), " got a gradient from stage ",
              stage_, " or the batch, after its reduction over replicas had ",
              "begun; list it in every stage that uses it, and pass no input ",
              "that is computed from it");
  entry.hooked = hooked && !entry.leaf.averaged_by_stage;
  Begin(entry, leaf);
  entry.open_for = stage_;
  // A hook may wait for the last microbatch, and must then see the whole sum.
  if (is_last_ && (entry.hooked || !entry.sum.defined())) return Settle(entry);
  Collect(entry, leaf);
}

// Empties a short gradient into a wider sum, before autograd adds to it.
void Account::Collect(Entry& entry, const at::Tensor& tensor) {
  at::Tensor& gradient = tensor.mutable_grad();
  if (!gradient.defined() || entry.leaf.summed_by_stage) return;
  const at::Tensor home = Home(entry, tensor);
  if (!home.defined() && (!options_.sum_in_float32 || gradient.is_sparse() ||
                          !IsShort(gradient.scalar_type()))) {
    return;
  }
  const at::Tensor part = Values(gradient);
  if (home.defined()) {
    if (home.is_same(part) || Aliases(home, part)) return;
    home.add_(part);
    gradient.reset();
    return;
  }
  if (entry.sum.defined()) {
    entry.sum.add_(part);
  } else {
    entry.sum = part.to(at::kFloat);
    sum_bytes_ += static_cast<int64_t>(entry.sum.nbytes());
    most_sum_bytes_ = std::max(most_sum_bytes_, sum_bytes_);
  }
  // Autograd adopts the next gradient if there is none, which saves a pass.
  if (entry.keeps_tensor || IsSubclass(gradient)) {
    part.zero_();
  } else {
    gradient.reset();
  }
}

void Account::Settle(Entry& entry) {
  const at::Tensor tensor = entry.Lock();
  const at::Tensor sum = std::exchange(entry.sum, {});
  if (sum.defined()) sum_bytes_ -= static_cast<int64_t>(sum.nbytes());
  if (!tensor.defined()) return;
  if (sum.defined()) {
    const at::Tensor gradient = DenseGradient(tensor);
    gradient.copy_(sum.add_(gradient));
  } else if (Home(entry, tensor).defined()) {
    Collect(entry, tensor);
  }
}

void Account::Seal(int stage) {
  for (const at::Tensor& weight : listed_.finished_by.at(stage)) {
    Entry& entry = *by_tensor_.at(weight.unsafeGetTensorImpl());
    entry.sealed = options_.data_parallel || entry.leaf.averaged_by_stage;
  }
}

void Account::Close() {
  for (Entry& entry : entries_) {
    if (std::exchange(entry.open_for, kNone) != kNone) Settle(entry);
    if (divisor_ == 1 || entry.step != step_) continue;
    if (const at::Tensor tensor = entry.Lock(); tensor.defined())
      Scale(entry, tensor, /*divide=*/true);
  }
  divisor_ = 1;
}

absl::Status Account::CheckGradientsAreKnown(const char* for_all) const {
  for (const Entry& entry : entries_) {
    const char* const purpose = entry.tied ? "its tie" : for_all;
    if (purpose == nullptr) continue;
    if (entry.action < first_action_ || !IsWeight(entry.leaf) ||
        (entry.listed && !entry.hooked)) {
      continue;
    }
    const at::Tensor weight = entry.Lock();
    if (!weight.defined()) continue;
    if (weight.numel() > 0 && !IsSubclass(weight) && weight.has_storage() &&
        weight.storage().nbytes() == 0) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "%s is a wrapper's working copy, as FSDP makes, so %s would miss it; "
          "make the wrapped module part of a stage's module",
          NameOf(weight), purpose));
    }
    if (entry.hooked && !Gradient(weight).defined()) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "a hook has taken the gradient of %s, so %s would miss it; say where "
          "it lives with the option gradient_of",
          NameOf(weight), purpose));
    }
  }
  return absl::OkStatus();
}

}  // namespace pipeloom::internal

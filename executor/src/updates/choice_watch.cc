#include "executor/src/updates/choice_watch.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "executor/src/rows/row_note.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

bool Ranks(const OperatorCall& op) {
  return op.Is({"argsort", "kthvalue", "median", "msort", "nanmedian",
                "nanquantile", "quantile", "sort", "topk"}) &&
         op.TakesDimension(0);
}

bool Compares(const OperatorCall& op) {
  return op.Is({"clamp", "clamp_max", "clamp_min", "clip", "ge", "greater",
                "gt", "hardshrink", "le", "less", "lt", "softshrink"});
}

bool GoesByElement(const OperatorCall& op) {
  return op.handle().hasTag(at::Tag::pointwise) || GoesByPlace(op) ||
         Compares(op);
}

bool Gathers(const OperatorCall& op) {
  return op.Is({"cat", "concat", "concatenate", "copy", "flatten_dense_tensors",
                "hstack", "index", "index_put", "masked_select", "nanquantile",
                "quantile", "stack"});
}

// Also one that has been expanded.
bool IsOneNumber(const at::Tensor& tensor) {
  return HasElements(tensor) &&
         Bytes::Of(tensor).size() == tensor.element_size();
}

bool IsMask(const at::Tensor& tensor) {
  return tensor.dim() > 1 && tensor.is_cpu() && !tensor.is_complex() &&
         tensor.eq(0).logical_or_(tensor.eq(1)).all().item<bool>() &&
         tensor.any().item<bool>() && !tensor.all().item<bool>();
}

// What a layer makes of a weight and an input is no score of that weight.
bool MayBeLayer(const OperatorCall& op) {
  return op.tensors().size() > 1 && !GoesByElement(op) && !Gathers(op);
}

// The lists that it has written to beside its results: a fused optimiser's
// state.
std::vector<Tensors> OtherResults(const OperatorCall& op) {
  std::vector<Tensors> lists;
  for (size_t index = 1; index < op.arguments().size(); ++index) {
    const c10::AliasInfo* alias =
        op.handle().schema().arguments()[index].alias_info();
    if (alias && alias->isWrite() && op.arguments()[index].isTensorList())
      lists.push_back(op.arguments()[index].toTensorVector());
  }
  return lists;
}

}  // namespace

void ChoiceWatch::Begin(const std::vector<Weight>& weights, bool is_alone) {
  is_alone_ = is_alone;
  if (!std::ranges::equal(weights, identities_, {}, &Weight::identity)) {
    memory_ = {};
    identities_.clear();
    shapes_.clear();
    for (const Weight& weight : weights) {
      identities_.push_back(weight.identity);
      shapes_.push_back(weight.values.sizes().vec());
    }
  }
  ++step_;
  numbers_.clear();
  listed_ = {};
  memory_.Filter([](const Memory& each) { return !each.spans.empty(); });
  trained_before_ = {0};
  for (int place = 0; place < std::ssize(weights); ++place) {
    const Weight& weight = weights[place];
    Own(weight.values, {place, place});
    Own(weight.gradient, {place, place, step_});
    trained_before_.push_back(trained_before_.back() +
                              (weight.gradient.defined() ? 1 : 0));
  }
}

void ChoiceWatch::Own(const at::Tensor& tensor, Origin origin) {
  if (!HasElements(tensor)) return;
  Memory& memory = memory_[tensor];
  if (std::exchange(memory.step, step_) != step_) memory.spans.clear();
  memory.spans.push_back({Bytes::Of(tensor), std::move(origin)});
}

void ChoiceWatch::Merge(const Origin& from, Origin& into) {
  into.first = std::min(into.first, from.first);
  into.last = std::max(into.last, from.last);
  into.step = std::max(into.step, from.step);
  if (from.choice && (!into.choice || into.keeps_order)) {
    into.choice = from.choice;
    into.keeps_order = from.keeps_order;
  }
}

bool ChoiceWatch::IsWide(const Origin& origin) const {
  if (origin.last <= origin.first) return false;
  const int trained =
      trained_before_[origin.last + 1] - trained_before_[origin.first];
  return origin.last + 1 - origin.first > std::ssize(identities_) / 2 ||
         trained > std::max(1, trained_before_.back() / 2);
}

bool ChoiceWatch::HasWeightsShape(const at::Tensor& tensor) const {
  return tensor.numel() > 1 &&
         std::ranges::any_of(
             shapes_, [&](const auto& each) { return tensor.sizes() == each; });
}

ChoiceWatch::Origin ChoiceWatch::Read(const at::Tensor& tensor) const {
  Origin origin;
  const Memory* memory = HasElements(tensor) ? memory_.Find(tensor) : nullptr;
  if (memory == nullptr) return origin;
  const Bytes read = Bytes::Of(tensor);
  for (const Span& span : memory->spans) {
    if (!read.Meets(span.bytes)) continue;
    // A part of a stack may be of any one of them.
    const bool is_known =
        read.Covers(span.bytes) || span.origin.first == span.origin.last;
    Merge(is_known ? span.origin : span.origin.Unplaced(), origin);
  }
  return origin;
}

ChoiceWatch::Origin ChoiceWatch::Derive(const OperatorCall& op,
                                        const Tensors& operands) {
  Origin of_many;
  Origin of_single;
  bool has_many = false;
  for (const at::Tensor& operand : operands) {
    if (!operand.defined() || IsOnlyAShape(op, operand)) continue;
    has_many |= operand.numel() > 1;
    Merge(Read(operand), IsOneNumber(operand) ? of_single : of_many);
  }
  if (of_many.empty() && of_single.empty()) return {};
  const bool compares = has_many && Compares(op);
  const bool scales =
      has_many && op.Is({"_foreach_div", "_foreach_mul", "div", "mul"});
  if ((compares || scales) && !numbers_.empty()) {
    for (const c10::IValue& argument : op.arguments()) {
      const auto found =
          numbers_.find(std::abs(NumberOf(argument).value_or(0)));
      if (found != numbers_.end()) Merge(found->second, of_single);
    }
  }
  const bool chooses =
      compares || (scales && (is_alone_ || of_single.step == 0))
          ? IsWide(of_single)
          : Ranks(op) && IsWide(of_many);
  const bool takes_hosts_bound =
      compares &&
      std::ranges::any_of(op.Numbers(),
                          [](double each) {
                            return std::isnormal(each) && !IsShortNumber(each);
                          }) &&
      IsHostsChoice();
  // A factor that all of a weight's scores share leaves them that weight's.
  if (has_many && GoesByElement(op)) of_single = of_single.Unplaced();
  Merge(of_single, of_many);
  if ((chooses || takes_hosts_bound) &&
      (!of_many.choice || of_many.keeps_order)) {
    of_many.choice = Locate(options_);
    of_many.keeps_order = scales && of_single.step > 0;
  }
  return MayBeLayer(op) ? of_many.Unplaced() : of_many;
}

void ChoiceWatch::Write(const at::Tensor& tensor, Origin origin,
                        bool may_be_mask) {
  if (!HasElements(tensor) || (origin.empty() && !memory_.Find(tensor))) return;
  Memory& memory = memory_[tensor];
  if (memory.step == step_) {
    if (!applied_) applied_ = origin.choice;
    if (origin.step == step_ && Read(tensor).step == 0) updated_ = step_;
    return;
  }
  const Bytes written = Bytes::Of(tensor);
  std::erase_if(memory.spans,
                [&](const Span& span) { return written.Covers(span.bytes); });
  if (origin.empty()) return;
  const bool is_mask = may_be_mask && origin.choice && HasWeightsShape(tensor);
  has_masks_ |= is_mask;
  memory.spans.push_back({written, std::move(origin), is_mask});
}

// Its operands, and any summary, may now be of all ranks. A ranking may have
// been the first half of one over all, unless it has become a mask already.
void ChoiceWatch::NoteReduction(const OperatorCall& op) {
  numbers_.clear();
  listed_ = {};
  for (const at::Tensor& operand : op.tensors()) Write(operand, {}, false);
  memory_.Filter([&](Memory& memory) {
    if (memory.step == step_) return true;
    for (Span& span : memory.spans) {
      if (span.is_mask) continue;
      span.origin.choice.reset();
      if (span.origin.first < span.origin.last &&
          span.bytes.IsSummaryOf(std::ssize(identities_)))
        span.origin = {};
    }
    return true;
  });
}

bool ChoiceWatch::IsHostsChoice() {
  has_answered_ = true;
  return IsWide(listed_);
}

void ChoiceWatch::FollowHost(const OperatorCall& op,
                             const std::vector<c10::IValue>& outputs) {
  if (op.tensors().empty() || outputs.empty()) return;
  const at::Tensor& operand = op.tensors()[0];
  if (op.Is({"_local_scalar_dense", "item"})) {
    const double size = std::abs(NumberOf(outputs[0]).value_or(0));
    const Origin origin = Read(operand);
    // A whole number may equal any other by chance.
    if (size > std::floor(size) && (origin.choice || IsWide(origin)))
      numbers_[size] = origin;
  }
  // numpy() and tolist() call the first, and from_numpy() and tensor() the
  // second.
  if (op.Is({"resolve_neg"}) && !Read(operand).empty()) {
    if (std::exchange(has_answered_, false)) listed_ = {};
    Merge(Read(operand), listed_);
  }
  if (op.Is({"lift_fresh"}) && HasElements(operand) &&
      HasWeightsShape(operand) && IsHostsChoice() && IsMask(operand))
    Write(operand, {.choice = Locate(options_)}, /*may_be_mask=*/true);
}

// Python's max() compares two numbers at a time and keeps one, which then
// stands for both.
void ChoiceWatch::FollowContest(const OperatorCall& op) {
  const Tensors& pair = op.tensors();
  const auto is_score = [&](const at::Tensor& each) {
    return IsOneNumber(each) && Read(each).last >= 0 &&
           memory_.Find(each)->step != step_;
  };
  if (!op.Is({"gt", "lt"}) || pair.size() != 2 ||
      !std::ranges::all_of(pair, is_score))
    return;
  Origin both = Read(pair[0]);
  const Origin other = Read(pair[1]);
  if (both.first == other.first && both.last == other.last) return;
  Merge(other, both);
  if (IsWide(both) && !both.choice) both.choice = Locate(options_);
  for (const at::Tensor& each : pair) Write(each, both, /*may_be_mask=*/false);
}

bool ChoiceWatch::See(const OperatorCall& op,
                      const std::vector<c10::IValue>& outputs) {
  if (LeavesStage(op, options_)) {
    NoteReduction(op);
    return true;
  }
  FollowHost(op, outputs);
  const auto is_known = [&](const at::Tensor& each) {
    return memory_.Find(each) != nullptr;
  };
  if (std::ranges::none_of(op.tensors(), is_known)) return false;
  FollowContest(op);
  const Tensors results = op.Results(outputs);
  const bool by_place = GoesByPlace(op);
  const std::vector<Tensors> others =
      by_place ? OtherResults(op) : std::vector<Tensors>();
  for (size_t place = 0; place < results.size(); ++place) {
    const Tensors operands = by_place ? OperandsAt(op, place) : op.tensors();
    if (!Writes(op, operands, results[place])) continue;
    Origin origin = Derive(op, operands);
    if (origin.keeps_order && Ranks(op) && !results[place].is_floating_point())
      origin.choice.reset();
    Write(results[place], origin, origin.choice && !Ranks(op));
    for (const Tensors& list : others) {
      if (place < list.size()) Write(list[place], origin, false);
    }
  }
  return true;
}

void ChoiceWatch::Apply(const Tensors& gradients) {
  for (const at::Tensor& gradient : gradients) {
    if (!applied_) applied_ = Read(gradient).choice;
  }
}

absl::Status ChoiceWatch::Verdict(bool is_over) const {
  CodePlace place = applied_;
  if (!place && is_over && has_masks_) {
    std::vector<CodePlace> masks;
    for (const c10::Storage& storage : memory_.Where(
             [&](const Memory& each) { return each.step != step_; })) {
      for (const Span& span : memory_.Find(storage)->spans) {
        if (span.is_mask) masks.push_back(span.origin.choice);
      }
    }
    // A loop that only counts for a log leaves its last one behind.
    if (masks.size() > 1) place = masks.front();
  }
  if (!place) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      *place,
      ", elements are picked or scaled by a ranking or a number from this "
      "rank's weights "
      "or gradients alone, as in global pruning. Work that out over "
      "the pipeline's group or within each weight, or turn "
      "`check_updates` off"));
}

}  // namespace pipeloom::internal

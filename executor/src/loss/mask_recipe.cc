#include "executor/src/loss/mask_recipe.h"

#include <ATen/ATen.h>
#include <ATen/core/Reduction.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <sstream>
#include <string>

#include "absl/strings/str_cat.h"
#include "executor/src/loss/division.h"
#include "executor/src/loss/weigher.h"
#include "executor/src/run/layout.h"
#include "pipeloom/executor/catch.h"

namespace pipeloom::internal {
namespace {

// None of them scales, since a factor may come from the number of rows.
bool WorksOnElements(const OperatorCall& op) {
  return op.Is({"__and__",     "__or__",      "abs",         "bitwise_and",
                "bitwise_not", "bitwise_or",  "clamp",       "eq",
                "ge",          "gt",          "isfinite",    "isnan",
                "le",          "logical_and", "logical_not", "logical_or",
                "lt",          "masked_fill", "ne",          "rsub",
                "to"}) ||
         (op.Is({"where"}) && op.arguments().size() == 3) ||
         (op.Is({"mul"}) && op.Numbers().empty());
}

bool WorksWithinRows(const OperatorCall& op) {
  if (op.Is({"unsqueeze"})) {
    const int64_t dim = op["dim"].toInt();
    return dim != 0 && dim != -op.tensors()[0].dim() - 1;
  }
  if (op.Is({"constant_pad_nd", "pad"}))
    return std::ssize(op["pad"].toListRef()) < 2 * op.tensors()[0].dim();
  return op.Is({"all", "any", "roll", "select", "slice", "squeeze", "sum"}) &&
         !op.TakesDimension(0);
}

bool Rearranges(const OperatorCall& op) {
  return op.Is({"broadcast_to", "expand", "expand_as", "flatten", "numpy_T",
                "permute", "repeat", "repeat_interleave", "reshape",
                "reshape_as", "squeeze", "t", "transpose", "unsqueeze", "view",
                "view_as"});
}

// Whether it may set one label that is not negative against another. A batch
// need not have that one yet.
bool TellsLabelsApart(const OperatorCall& op) {
  const std::optional<double> bound = NumberOf(op["other"]);
  if (!bound || op.tensors()[0].scalar_type() == at::kBool) return false;
  return op.Is({"ge", "lt"}) ? *bound > 0
                             : op.Is({"eq", "gt", "le", "ne"}) && *bound >= 0;
}

// It puts what has been picked back among the rest.
bool Scatters(const OperatorCall& op) {
  return op.Is({"index_add", "index_copy", "index_put", "masked_scatter",
                "scatter", "scatter_add", "scatter_reduce"});
}

}  // namespace

at::Tensor MaskRecipe::Count(const Batch& batch) const {
  const c10::NoGradGuard no_grad;
  at::Tensor count;
  IgnoringErrors([&] {
    count = make(batch).sum(at::kDouble).nan_to_num_(0, 0, 0).mul_(copies);
  });
  return count;
}

MaskWatch::MaskWatch(const Batch& batch, const Batch& other, double rows,
                     bool training)
    : batch_(batch), training_(training) {
  const at::Tensor labels = LabelsOf(batch);
  const auto add = [&](std::string name,
                       std::function<at::Tensor(const Batch&)> take) {
    const at::Tensor own = take(batch_);
    if (HasPlainMemory(own) && !IsSubclass(own) && !own.requires_grad() &&
        own.dim() > 0 && static_cast<double>(own.size(0)) == rows &&
        (&other == &batch_ || !take(other).is_same(own)))
      masks_.Set(own, MaskRecipe{.make = std::move(take),
                                 .name = std::move(name),
                                 .is_of_labels = own.is_same(labels)});
  };
  for (size_t index = 0; index < batch_.targets.size(); ++index) {
    add(absl::StrCat(index), [index](const Batch& batch) {
      return index < batch.targets.size() ? batch.targets[index] : at::Tensor();
    });
  }
  for (const std::string& name : batch_.side | std::views::keys) {
    add(name, [name](const Batch& batch) {
      const auto found = batch.side.find(name);
      return found != batch.side.end() ? found->second : at::Tensor();
    });
  }
}

void MaskWatch::See(const OperatorCall& op,
                    const std::vector<c10::IValue>& outputs) {
  const auto is_known = [&](const at::Tensor& each) {
    return masks_.Find(each) != nullptr || sums_.Find(each) != nullptr;
  };
  const Tensors results = op.Results(outputs);
  FollowPicks(op, results);
  if (std::ranges::none_of(op.tensors(), is_known)) return;
  has_been_tested_ |= op.Is({"is_nonzero", "item"});
  if (const MaskRecipe* read = sums_.Find(op.tensors()[0])) {
    if (op.Is({"is_nonzero", "item"})) tested_.push_back(*read);
    // The host may divide by it, or only log it.
    if (op.Is({"item"})) used_.insert(used_.begin(), *read);
  }
  if (results.empty()) return;
  const at::Tensor& result = results[0];
  if (op.Passes(result) || IsSubclass(result) || result.is_nested()) return;
  // What has no graph in training is for a log.
  if (result.requires_grad() || !training_) NoteUse(op, result);
  if (const MaskRecipe* mask = masks_.Find(op.tensors()[0]);
      mask != nullptr && op.Joins(0) && result.scalar_type() != at::kBool)
    reduced_.push_back(*mask);
  FollowSum(op, result);
  std::optional<MaskRecipe> recipe = Follow(op, result);
  recipe ? masks_.Set(result, *std::move(recipe)) : masks_.Erase(result);
}

void MaskWatch::FollowPicks(const OperatorCall& op, const Tensors& results) {
  const Tensors& operands = op.tensors();
  const auto is_picked = [&](const at::Tensor& each) {
    return picked_.Find(each) != nullptr;
  };
  const auto first = std::ranges::find_if(operands, is_picked);
  std::optional<MaskRecipe> mask;
  if (PicksByData(op)) {
    const auto is_mask = [](const at::Tensor& each) {
      return each.scalar_type() == at::kBool;
    };
    const auto backwards = operands | std::views::reverse;
    const auto last = std::ranges::find_if(backwards, is_mask);
    if (last != backwards.end() && first != operands.begin() &&
        masks_.Find(*last) != nullptr)
      mask = tested_.emplace_back(*masks_.Find(*last));
  } else if (first == operands.end() ||
             (Scatters(op) && first != operands.begin())) {
    return;
  } else {
    mask = *picked_.Find(*first);
  }
  for (const at::Tensor& result : results) {
    if (HasPlainMemory(result) && result.dim() > 0) picked_.Set(result, mask);
  }
}

std::optional<MaskRecipe> MaskWatch::LabelsIn(const OperatorCall& op) const {
  const c10::IValue target = op["target"];
  const c10::IValue ignored = op["ignore_index"];
  if (!target.isTensor() || !ignored.isInt() ||
      NumberOf(op["reduction"]) != at::Reduction::Mean)
    return std::nullopt;
  const MaskRecipe* labels = masks_.Find(target.toTensor());
  if (labels == nullptr) return std::nullopt;
  const at::Tensor weights =
      op.tensors().size() > 2 ? op.tensors()[2] : at::Tensor();
  MaskRecipe counted = *labels;
  counted.is_counted = true;
  counted.name = absl::StrCat(weights.defined() ? "weighed " : "", "labels(",
                              labels->name, ")");
  counted.make = [make = labels->make, index = ignored.toInt(),
                  weights](const Batch& batch) {
    const at::Tensor all = make(batch);
    return CountOfLabels(all, all.ne(index), weights);
  };
  return counted;
}

std::optional<MaskRecipe> MaskWatch::MaskBehind(const OperatorCall& op,
                                                const MeanTerm& mean) const {
  if (mean.first_divisor) {
    const MaskRecipe* sum =
        mean.factor.defined() ? sums_.Find(mean.factor) : nullptr;
    return sum != nullptr ? std::optional(*sum) : std::nullopt;
  }
  if (std::optional<MaskRecipe> labels = LabelsIn(op);
      labels && mean.over_labels)
    return labels;
  const auto* picked = picked_.Find(op.tensors()[0]);
  return picked != nullptr && !mean.class_weights.defined() ? *picked
                                                            : std::nullopt;
}

bool MaskWatch::CountsData(const OperatorCall& op, const MeanTerm& mean) const {
  return mean.factor.defined() || mean.over_labels ||
         (mean.first_divisor ? mean.over_selection
                             : picked_.Find(op.tensors()[0]) != nullptr);
}

void MaskWatch::FollowSum(const OperatorCall& op, const at::Tensor& result) {
  if (result.numel() != 1 || result.requires_grad()) return;
  const ByTensor<MaskRecipe>& known =
      op.Is({"all", "any", "count_nonzero", "sum"}) &&
              masks_.Find(op.tensors()[0])
          ? masks_
          : sums_;
  for (const at::Tensor& tensor : op.tensors()) {
    if (const MaskRecipe* recipe = known.Find(tensor))
      return sums_.Set(result, *recipe);
  }
}

void MaskWatch::NoteUse(const OperatorCall& op, const at::Tensor& result) {
  const bool divides = op.Is({"div", "true_divide"}) && result.numel() == 1;
  for (const at::Tensor& tensor : op.tensors() | std::views::drop(1)) {
    const bool picks = PicksByData(op) && tensor.scalar_type() == at::kBool;
    const MaskRecipe* recipe = (divides ? sums_ : masks_).Find(tensor);
    if (recipe != nullptr && (divides || picks)) used_.push_back(*recipe);
  }
  if (std::optional<MaskRecipe> labels = LabelsIn(op)) {
    used_.push_back(*labels);
    counted_.emplace_back(op["target"].toTensor(), *std::move(labels));
  }
}

std::optional<MaskRecipe> MaskWatch::CountedIn(const at::Tensor& labels) const {
  for (const auto& [given, recipe] : counted_) {
    if (Aliases(given, labels) && given.numel() == labels.numel() &&
        given.storage_offset() == labels.storage_offset())
      return recipe;
  }
  return std::nullopt;
}

std::optional<MaskRecipe> MaskWatch::Follow(const OperatorCall& op,
                                            const at::Tensor& result) const {
  const at::Tensor& operand = op.tensors()[0];
  const MaskRecipe* first = masks_.Find(operand);
  if (first == nullptr || operand.numel() == 0) return std::nullopt;
  // Its end may be the length of this batch alone.
  const bool is_whole_slice =
      op.Is({"slice"}) && result.sizes() == operand.sizes();
  if (is_whole_slice ||
      op.Is({"alias", "clone", "contiguous", "detach", "type_as"}) ||
      (op.Is({"to"}) && op.tensors().size() > 1))
    return *first;
  if (WorksOnElements(op) || (!first->is_flat && WorksWithinRows(op)))
    return Repeat(op, result);
  if (!Rearranges(op)) return std::nullopt;
  // Its sizes need not be those of other microbatches.
  return MaskRecipe{[make = first->make](const Batch& batch) {
                      return make(batch).flatten();
                    },
                    first->name,
                    first->copies * static_cast<double>(result.numel()) /
                        static_cast<double>(operand.numel()),
                    /*is_flat=*/true, first->is_of_labels};
}

std::optional<MaskRecipe> MaskWatch::Repeat(const OperatorCall& op,
                                            const at::Tensor& result) const {
  MaskRecipe made = *masks_.Find(op.tensors()[0]);
  std::vector<c10::IValue> arguments = op.arguments();
  // Other batches may be longer than `x[:, 1:length]` says.
  if (const c10::IValue end = op["end"];
      op.Is({"slice"}) && end.isInt() &&
      end.toInt() >= op.tensors()[0].size(op["dim"].toInt()))
    arguments.at(
        op.handle().schema().argumentIndexWithName("end").value()) = {};
  std::vector<std::pair<size_t, decltype(made.make)>> operands;
  std::ostringstream name;
  name << op.name() << '(';
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (const std::optional<double> number = NumberOf(arguments[index])) {
      // A bound is often the batch's length.
      if (!op.Is({"clamp"})) name << *number << ' ';
      continue;
    }
    if (arguments[index].isIntList()) name << arguments[index] << ' ';
    if (!arguments[index].isTensor()) continue;
    const at::Tensor tensor = std::exchange(arguments[index], {}).toTensor();
    if (!tensor.defined()) continue;
    const MaskRecipe* recipe = masks_.Find(tensor);
    // Broadcasting may set rows against rows.
    if (recipe == nullptr || recipe->is_flat != made.is_flat ||
        recipe->copies != made.copies ||
        (WorksOnElements(op) && (made.is_flat ? tensor.numel() != result.numel()
                                              : tensor.dim() != result.dim())))
      return std::nullopt;
    operands.emplace_back(index, recipe->make);
    made.is_of_labels &= recipe->is_of_labels;
    name << recipe->name << ' ';
  }
  made.is_of_labels &= !TellsLabelsApart(op);
  if (!op.Is({"to"})) made.name = name.str() + ')';
  made.make = [handle = op.handle(), arguments = std::move(arguments),
               operands = std::move(operands)](const Batch& batch) {
    std::vector<c10::IValue> stack = arguments;
    for (const auto& [index, make] : operands) {
      const at::Tensor operand = make(batch);
      stack[index] = handle.schema().is_mutable() ? operand.clone() : operand;
    }
    handle.callBoxed(stack);
    return stack.at(0).toTensor();
  };
  return made;
}

std::map<std::string, at::Tensor> MaskWatch::Counts() const {
  std::map<std::string, at::Tensor> counts;
  for (const auto* recipes : {&used_, &reduced_}) {
    for (const MaskRecipe& recipe : *recipes) {
      if (counts.contains(recipe.name)) continue;
      if (at::Tensor count = recipe.Count(batch_); count.defined())
        counts[recipe.name] = std::move(count);
    }
  }
  return counts;
}

std::optional<MaskRecipe> MaskWatch::FindEmpty() const {
  for (const MaskRecipe& recipe : tested_ | std::views::reverse) {
    const at::Tensor count = recipe.Count(batch_);
    if (count.defined() && count.item<double>() == 0) return recipe;
  }
  return std::nullopt;
}

std::optional<MaskRecipe> MaskWatch::FindIn(
    const std::vector<MaskRecipe>& recipes, double divisor,
    double precision) const {
  std::optional<MaskRecipe> of_a_part;
  for (const MaskRecipe& recipe : recipes | std::views::reverse) {
    const at::Tensor counted = recipe.Count(batch_);
    if (!counted.defined()) continue;
    const auto count = counted.item<double>();
    // A divisor is often kept from being 0.
    if (count == 0 ? divisor <= 1
                   : std::abs(divisor - count) <= precision * count)
      return recipe;
    const double times = divisor / count;
    if (!of_a_part && count > 0 && times > 1 &&
        std::abs(times - std::round(times)) <= 1e-4 * times)
      of_a_part = recipe;
  }
  return of_a_part;
}

}  // namespace pipeloom::internal

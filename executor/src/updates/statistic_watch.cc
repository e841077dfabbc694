#include "executor/src/updates/statistic_watch.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "executor/src/rows/row_note.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

constexpr int kBitsInWord = 64;

// The host's number by which it scales an operand, if any.
std::optional<double> FactorOf(const OperatorCall& op, size_t place) {
  const bool divides = op.Is({"_foreach_div", "div"});
  const bool scales = divides || op.Is({"_foreach_mul", "mul"});
  c10::IValue value = op["alpha"];
  if (scales) value = op.arguments().at(1);
  if (value.isList()) value = c10::IValue(value.toListRef()[place]);
  const std::optional<double> number = NumberOf(value);
  return number && divides ? 1 / *number : number;
}

bool Squares(const OperatorCall& op) {
  return op.Is({"_foreach_norm", "linalg_norm", "linalg_vector_norm", "norm",
                "pow", "square"}) ||
         (op.Is({"dot", "mul"}) && op.tensors().size() == 2 &&
          Aliases(op.tensors()[0], op.tensors()[1]));
}

}  // namespace

StatisticWatch::StatisticWatch(const Tensors& weights, const Tensors& gradients,
                               const ExecutorOptions& options)
    : options_(options) {
  for (const at::Tensor& weight : weights) {
    if (HasElements(weight)) memory_[weight].has_weight = true;
  }
  for (const at::Tensor& gradient : gradients) {
    if (!HasElements(gradient)) continue;
    Span span = {Bytes::Of(gradient)};
    span.lineage.is_of_gradients = true;
    span.lineage.sources.resize(num_gradients_ / kBitsInWord);
    span.lineage.sources.push_back(1ULL << (num_gradients_++ % kBitsInWord));
    memory_[gradient].has_gradient = true;
    memory_[gradient].spans.push_back(std::move(span));
  }
}

void StatisticWatch::Expect(const at::Tensor& gradient, std::string name) {
  expected_.emplace_back(Read(gradient), std::move(name));
}

void StatisticWatch::Distrust(const c10::Storage& kept, Share share) {
  Memory& memory = memory_[kept];
  // A fused loss may have made a gradient in its forward.
  if (memory.has_weight || memory.has_gradient) return;
  memory.spans = {{{0, static_cast<int64_t>(kept.nbytes())}, {.share = share}}};
}

void StatisticWatch::Protect(const at::Tensor& state) {
  if (HasElements(state) && memory_.Find(state) == nullptr)
    memory_[state].has_state = true;
}

// Numbers, and stacks of one for each gradient, are a log's.
bool StatisticWatch::IsKept(const Memory& memory) const {
  return !memory.has_weight && !memory.has_gradient &&
         std::ranges::any_of(memory.spans, [&](const Span& span) {
           const Lineage& own = span.lineage;
           return !span.bytes.IsSummaryOf(num_gradients_) &&
                  (own.use || (own.is_computed && !has_seen_update_));
         });
}

bool StatisticWatch::HasKept() const {
  return !memory_.Where([&](const Memory& each) { return IsKept(each); })
              .empty();
}

void StatisticWatch::Inherit(const StatisticWatch& earlier) {
  const auto is_kept = [&](const Memory& each) { return earlier.IsKept(each); };
  for (const c10::Storage& storage : earlier.memory_.Where(is_kept)) {
    Memory memory = *earlier.memory_.Find(storage);
    for (Span& span : memory.spans) span.lineage.factor.reset();
    memory_.Add(storage, std::move(memory));
  }
}

int64_t StatisticWatch::Count(const Lineage& lineage) {
  int64_t count = 0;
  for (const uint64_t word : lineage.sources) count += std::popcount(word);
  return count;
}

void StatisticWatch::Merge(const Lineage& from, Lineage& into) {
  into.sources.resize(std::max(into.sources.size(), from.sources.size()));
  for (size_t word = 0; word < from.sources.size(); ++word)
    into.sources[word] |= from.sources[word];
  if (!into.use) into.use = from.use;
  if (!into.local) into.local = from.local;
  into.is_of_gradients |= from.is_of_gradients;
  into.share = std::max(into.share, from.share);
  if (!into.factor) into.factor = from.factor;
  into.is_computed |= from.is_computed;
  into.is_size |= from.is_size;
}

int64_t StatisticWatch::Extent(const Lineage& lineage) {
  const Sources& words = lineage.sources;
  const auto first = std::ranges::find_if(words, std::identity());
  if (first == words.end()) return 0;
  return (words.end() - first) * kBitsInWord - std::countr_zero(*first) -
         std::countl_zero(words.back());
}

bool StatisticWatch::IsWide(const Lineage& lineage) const {
  return Extent(lineage) > std::max<int64_t>(1, num_gradients_ / 2);
}

StatisticWatch::Lineage StatisticWatch::Read(const at::Tensor& tensor) const {
  Lineage lineage;
  const Memory* memory = HasElements(tensor) ? memory_.Find(tensor) : nullptr;
  if (memory == nullptr) return lineage;
  const Bytes read = Bytes::Of(tensor);
  for (const Span& span : memory->spans) {
    if (!read.Meets(span.bytes)) continue;
    // A part of a stack may be of any one of them.
    const bool is_part = !read.Covers(span.bytes);
    Lineage own = span.lineage;
    if (is_part && Count(own) > 1) own.sources.clear();
    Merge(own, lineage);
  }
  return lineage;
}

StatisticWatch::Lineage StatisticWatch::Derive(const OperatorCall& op,
                                               const Tensors& operands,
                                               size_t place) {
  Lineage lineage;
  bool takes_statistic = false;
  Sources local;
  for (const at::Tensor& operand : operands) {
    if (IsOnlyAShape(op, operand)) continue;
    const Lineage own = Read(operand);
    // Nothing tells one block's from that of a part which two ranks share.
    takes_statistic |= (IsWide(own) || Extent(own) > 2) && operand.numel() == 1;
    if (operand.numel() == 1 && Count(own) > 1) local = own.sources;
    Merge(own, lineage);
    if (&operand != operands.data() || !op.handle().schema().is_mutable())
      Merge(own, taken_);
  }
  if (!lineage.is_of_gradients) return lineage;
  lineage.is_size |= !lineage.is_computed && Squares(op);
  if (!takes_statistic && !local.empty() &&
      (!lineage.local || lineage.local->sources != local)) {
    lineage.local = std::make_shared<Local>(std::move(local), Locate(options_));
  }
  if (!lineage.is_computed && !lineage.factor)
    lineage.factor = FactorOf(op, place);
  lineage.is_computed |=
      !op.Is({"_foreach_copy", "_to_copy", "cat", "clone", "contiguous", "copy",
              "flatten", "flatten_dense_tensors", "reshape", "to"});
  if (takes_statistic && !lineage.use) lineage.use = Locate(options_);
  const auto is_infinite = [](double number) { return std::isinf(number); };
  if (takes_statistic && op.Is({"div", "mul"}) &&
      std::ranges::any_of(op.Numbers(), is_infinite)) {
    measured_ = lineage.use;
    return {};
  }
  return lineage;
}

std::optional<double> StatisticWatch::HostFactor() const {
  if (num_gradients_ == 0) return std::nullopt;
  if (factors_.empty()) return 0;
  std::map<double, size_t> counts;
  for (const double factor : factors_) {
    if (std::isfinite(factor) && 2 * ++counts[factor] > factors_.size())
      return factor;
  }
  return std::nullopt;
}

CodePlace StatisticWatch::ReadNorms() const {
  return IsWide(norms_read_) ? place_of_norms_ : nullptr;
}

void StatisticWatch::NotePooled(const OperatorCall& op) {
  for (const at::Tensor& operand : op.tensors()) {
    if (memory_.Find(operand) == nullptr) continue;
    for (Span& span : memory_[operand].spans) {
      if (span.lineage.share == Share::kReplica)
        span.lineage.share = Share::kAll;
    }
  }
}

void StatisticWatch::NoteRead(const OperatorCall& op) {
  const at::Tensor& operand = op.tensors()[0];
  const bool reads = op.Is({"_local_scalar_dense", "is_nonzero", "item"});
  // tolist() and numpy() call it.
  const bool lists = op.Is({"resolve_neg"});
  const bool bounds = op.Is({"ge", "gt", "le", "lt"}) && operand.numel() == 1 &&
                      NumberOf(op["other"]) != 0;
  if (!reads && !lists && !bounds) return;
  const Lineage own = Read(operand);
  if (reads) Merge(own, read_);
  if (!own.is_size || !operand.is_floating_point()) return;
  // An optimiser may well go by each weight's own.
  if (has_met_optimizer_ && (bounds || !IsWide(own))) return;
  if (!bounds) {
    Merge(own, norms_read_);
    place_of_norms_ = Locate(options_);
  } else if (IsWide(own)) {
    bounded_ = Locate(options_);
  }
}

void StatisticWatch::NoteApplied(const Lineage& lineage) {
  if (!applied_) applied_ = lineage.use;
  if (lineage.share > applied_share_) {
    applied_share_ = lineage.share;
    applied_part_ = Locate(options_);
  }
  if (lineage.local)
    locals_.emplace(lineage.local->sources, lineage.local->place);
}

void StatisticWatch::Write(const at::Tensor& tensor, Lineage lineage) {
  if (!HasElements(tensor) ||
      (!lineage.is_of_gradients && lineage.share == Share::kAll &&
       !memory_.Find(tensor)))
    return;
  Memory& memory = memory_[tensor];
  has_seen_update_ |= memory.has_weight;
  if (memory.has_weight && lineage.is_of_gradients)
    factors_.push_back(std::abs(lineage.factor.value_or(1)));
  if (memory.has_weight || memory.has_gradient) NoteApplied(lineage);
  if (memory.has_state) NoteApplied({.share = lineage.share});
  // What the trainer computes with its weights is no statistic of gradients.
  if (memory.has_weight) return;
  const Bytes written = Bytes::Of(tensor);
  const auto is_covered = [&](const Span& span) {
    return written.Covers(span.bytes);
  };
  // A gradient stays itself until it is zeroed.
  if (memory.has_gradient && lineage.is_of_gradients) {
    for (Span& span : memory.spans) {
      if (is_covered(span)) span.lineage.factor = lineage.factor;
    }
    return;
  }
  std::erase_if(memory.spans, is_covered);
  memory.spans.push_back({written, std::move(lineage)});
}

void StatisticWatch::See(const OperatorCall& op,
                         const std::vector<c10::IValue>& outputs) {
  if (op.tensors().empty()) return;
  if (op.IsCollective()) NotePooled(op);
  if (LeavesStage(op, options_)) {
    // Numbers, and stacks of one for each gradient, may now be all ranks'.
    measured_.reset();
    bounded_.reset();
    norms_read_ = {};
    memory_.Filter([&](const Memory& memory) {
      return memory.has_weight || memory.has_gradient || memory.has_state ||
             std::ranges::any_of(memory.spans, [&](const Span& span) {
               return !span.bytes.IsSummaryOf(num_gradients_);
             });
    });
    return;
  }
  NoteRead(op);
  const Tensors results = op.Results(outputs);
  const bool by_place = GoesByPlace(op);
  const Lineage of_all = by_place ? Lineage() : Derive(op, op.tensors(), 0);
  for (size_t place = 0; place < results.size(); ++place) {
    const Tensors operands = by_place ? OperandsAt(op, place) : op.tensors();
    if (Writes(op, operands, results[place]))
      Write(results[place], by_place ? Derive(op, operands, place) : of_all);
  }
}

bool StatisticWatch::Apply(const Tensors& gradients) {
  Lineage lineage;
  for (const at::Tensor& gradient : gradients) {
    const Lineage own = Read(gradient);
    NoteApplied(own);
    Merge(own, lineage);
  }
  Merge(lineage, taken_);
  has_met_optimizer_ |= lineage.is_of_gradients;
  is_applying_all_ |= Count(lineage) == num_gradients_;
  return lineage.is_of_gradients;
}

absl::Status StatisticWatch::Verdict(bool is_over) const {
  const CodePlace& use = applied_ || !is_over ? applied_ : bounded_;
  if (use || (locals_.size() == 1 && (is_over || is_applying_all_))) {
    return absl::FailedPreconditionError(absl::StrCat(
        *(use ? use : locals_.begin()->second),
        ", the update goes by a number that is worked out from this rank's "
        "gradients alone, such as their norm. To clip, give `max_grad_norm` to "
        "the step; otherwise reduce that number over the pipeline's group, or "
        "turn `check_updates` off"));
  }
  if (applied_share_ == Share::kReplica) {
    return absl::FailedPreconditionError(absl::StrCat(
        *applied_part_,
        ", the update goes by a buffer that only this replica's forwards have "
        "filled, as a router's counts are. Reduce that over the replicas "
        "first, or turn `check_updates` off"));
  }
  if (applied_share_ == Share::kMicrobatch) {
    return absl::FailedPreconditionError(absl::StrCat(
        *applied_part_,
        ", the update goes by activations that a forward or its hook has kept, "
        "as K-FAC's does, and each forward has seen only one microbatch. If "
        "that is meant, or if you have added up all of them, turn "
        "`check_updates` off"));
  }
  if (!is_over) return absl::OkStatus();
  for (const auto& [gradient, name] : expected_) {
    Lineage with = taken_;
    Merge(gradient, with);
    if (!has_seen_update_ || Count(taken_) == 0 || Count(with) == Count(taken_))
      continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "`max_grad_norm` has counted the gradient of ", name,
        ", which the update has passed over, as it would a discriminator's or "
        "a critic's. List such weights in `exclude` or freeze them, or turn "
        "`check_updates` off"));
  }
  if (!measured_) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      *measured_,
      ", clipping to an infinite bound has measured this rank's gradients "
      "alone. Give the step an infinite `max_grad_norm` and read its "
      "`grad_norm`, or turn `check_updates` off"));
}

}  // namespace pipeloom::internal

#include "executor/src/operators/operator_call.h"

#include <ATen/ATen.h>
#include <ATen/SequenceNumber.h>
#include <ATen/core/Reduction.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_split.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {

namespace {

Tensors TensorsAmong(const std::vector<c10::IValue>& values) {
  Tensors tensors;
  const auto take = [&](const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined())
      tensors.push_back(value.toTensor());
  };
  for (const c10::IValue& value : values) {
    if (value.isList()) std::ranges::for_each(value.toListRef(), take);
    take(value);
  }
  return tensors;
}

}  // namespace

OperatorCall::OperatorCall(c10::OperatorHandle handle,
                           c10::ArrayRef<const c10::IValue> arguments)
    : handle_(std::move(handle)),
      arguments_(arguments.begin(), arguments.end()),
      name_(NameOf(handle_)),
      tensors_(TensorsAmong(arguments_)),
      node_(at::sequence_number::peek()) {}

Tensors OperatorCall::Results(const std::vector<c10::IValue>& outputs) const {
  if (!outputs.empty()) return TensorsAmong(outputs);
  const c10::IValue self = (*this)["self"];
  return self.isTensorList() ? self.toTensorVector() : Tensors();
}

std::string_view OperatorCall::NameOf(const c10::OperatorHandle& handle) {
  std::string_view name = handle.operator_name().name;
  name.remove_prefix(name.find("::") + 2);
  if (name.ends_with('_') && !name.ends_with("__")) name.remove_suffix(1);
  return name;
}

bool OperatorCall::IsAten() const {
  return handle_.operator_name().name.starts_with("aten::");
}

bool OperatorCall::Is(std::initializer_list<std::string_view> names) const {
  return std::ranges::find(names, name_) != names.end();
}

c10::IValue OperatorCall::operator[](std::string_view argument) const {
  const std::optional<int> index =
      handle_.schema().argumentIndexWithName(argument);
  return index && *index < arguments_.size() ? arguments_[*index]
                                             : c10::IValue();
}

bool OperatorCall::TakesDimension(int64_t dim) const {
  const c10::IValue given = (*this)[Is({"flip", "roll"}) ? "dims" : "dim"];
  std::vector<int64_t> dims;
  if (given.isInt()) dims = {given.toInt()};
  if (given.isIntList()) dims = given.toIntVector();
  return dims.empty() || std::ranges::any_of(dims, [&](int64_t each) {
           return (each - dim) % std::max<int64_t>(1, tensors_[0].dim()) == 0;
         });
}

bool OperatorCall::WorksAlong() const {
  static const auto* const kNames = new absl::flat_hash_set<std::string>(
      absl::StrSplit("_aminmax _fft_c2c _fft_c2r _fft_r2c "
                     "_fused_moving_avg_obs_fq_helper _log_softmax _softmax "
                     "_unique2 amax amin aminmax argmax argmin argsort "
                     "bincount count_nonzero cummax cummin cumprod cumsum diff "
                     "flip histc kthvalue linalg_norm linalg_vector_norm "
                     "log_softmax logcumsumexp logsumexp max mean median min "
                     "mode nanmean nanmedian nanquantile nansum norm prod "
                     "quantile roll softmax sort std std_mean sum topk "
                     "unique_dim var var_mean",
                     ' '));
  return kNames->contains(absl::string_view(name_.data(), name_.size())) &&
         !(*this)["other"].isTensor();
}

bool OperatorCall::Joins(int64_t dim) const {
  if (const c10::IValue how = (*this)["reduction"]; how.isInt())
    return how.toInt() != at::Reduction::None;
  return !tensors_.empty() && tensors_[0].dim() > 0 && WorksAlong() &&
         TakesDimension(dim);
}

bool OperatorCall::PairsRows(const at::Tensor& result) const {
  if (tensors_.size() != 2) return false;
  const at::Tensor& first = tensors_[0];
  const at::Tensor& second = tensors_[1];
  // Other rows than their own. A table's are no rows of the batch.
  if (Is({"index", "index_select"})) {
    const c10::IValue indices = (*this)["indices"];
    return first.grad_fn() && second.scalar_type() != at::kBool &&
           (indices.isNone() ? TakesDimension(0)
                             : indices.toListRef().size() == 1);
  }
  return !result.requires_grad() && result.dim() == 2 && result.size(0) > 1 &&
         result.size(0) == result.size(1) && Aliases(first, second) &&
         (Is({"cdist", "matmul", "mm"}) || first.sizes() != second.sizes());
}

bool OperatorCall::IsPlain(const at::Tensor& result) const {
  if (Is({"sum", "mean"})) return result.numel() == 1;
  if (Is({"log_softmax", "select", "slice"}))
    return !TakesDimension(0) || result.sizes() == tensors_[0].sizes();
  return handle_.hasTag(at::Tag::pointwise) || (*this)["reduction"].isInt() ||
         Is({"alias", "contiguous", "detach", "flatten", "pad", "permute",
             "reshape", "square", "squeeze", "to", "transpose", "type_as",
             "unsqueeze", "view", "view_as"});
}

bool OperatorCall::HasIdleCap() const {
  if (!Is({"slice", "topk"}) || tensors_[0].dim() != 1) return false;
  const c10::IValue cap = (*this)[Is({"topk"}) ? "k" : "end"];
  // A slice that ends just there is as likely to be the last of several parts.
  const int64_t least = tensors_[0].size(0) + (Is({"slice"}) ? 1 : 0);
  return cap.isInt() && cap.toInt() >= least &&
         cap.toInt() < std::numeric_limits<int32_t>::max();
}

bool OperatorCall::IsRandom() const {
  if (!handle_.hasTag(at::Tag::nondeterministic_seeded)) return false;
  const c10::IValue trains = (*this)["train"];
  return !(trains.isBool() && !trains.toBool()) &&
         NumberOf((*this)["dropout_p"]) != 0 &&
         NumberOf((*this)["dropout"]) != 0;
}

bool OperatorCall::IsCollective() const {
  return handle_.operator_name().name.find("c10d") != std::string::npos;
}

bool OperatorCall::Passes(const at::Tensor& result) const {
  if (Is({"broadcast_tensors"})) {
    return std::ranges::any_of(
        tensors_, [&](const at::Tensor& each) { return each.is_same(result); });
  }
  return !tensors_.empty() && result.is_same(tensors_[0]) &&
         !handle_.schema().is_mutable() && !Is({"lift_fresh"});
}

std::vector<double> OperatorCall::Numbers() const {
  std::vector<double> numbers;
  const std::vector<c10::Argument>& formal = handle_.schema().arguments();
  for (size_t index = 0; !Is({"arange"}) && index < arguments_.size();
       ++index) {
    const c10::IValue& argument = arguments_[index];
    if (argument.isInt() &&
        !c10::NumberType::get()->isSubtypeOf(*formal[index].type()))
      continue;
    if (const auto number = NumberOf(argument)) numbers.push_back(*number);
  }
  return numbers;
}

bool OperatorCall::TakesNumber() const {
  return Is({"lift_fresh"}) || std::ranges::any_of(tensors_, IsNumber) ||
         std::ranges::any_of(Numbers(), [](double number) {
           return number != 0 && number != 1;
         });
}

bool IsNumber(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_complex() &&
         tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

double ValueOf(const at::Tensor& number) {
  // A dispatch mode would be handed a Python number, which has no item().
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::DispatchKey::Python);
  return number.item<double>();
}

bool IsShortNumber(double number) {
  if (!std::isnormal(number)) return false;
  const double size = std::abs(number);
  const double digits = size * std::pow(10, 3 - std::floor(std::log10(size)));
  return std::abs(digits - std::round(digits)) < 1e-10;
}

std::optional<double> NumberOf(const c10::IValue& value) {
  if (value.isInt() || value.isDouble()) return value.toScalar().toDouble();
  if (!value.isTensor() || !IsNumber(value.toTensor())) return std::nullopt;
  return ValueOf(value.toTensor());
}

}  // namespace pipeloom::internal

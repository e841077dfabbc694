#include "executor/src/loss/extras.h"

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "executor/src/loss/added_watch.h"
#include "executor/src/loss/loss_graph.h"
#include "executor/src/run/layout.h"
#include "executor/src/run/pinned.h"

namespace pipeloom::internal {
namespace {

constexpr std::string_view kLossLabel = "pipeloom's added loss";
constexpr std::string_view kMetricsLabel = "pipeloom's metrics:\n";
// The terms that are weighed apart reach the step's loss as metrics.
constexpr const char* kSumOf = "\tthe sum of ";
constexpr const char* kCountOf = "\tthe count of ";

}  // namespace

void Extras::Unpack(Tensors& tensors, Labels& labels) {
  const auto take = [&] {
    at::Tensor last = std::move(tensors.back());
    tensors.pop_back();
    labels.pop_back();
    return last;
  };
  if (!labels.empty() && labels.back().starts_with(kMetricsLabel)) {
    names_ = labels.back().substr(kMetricsLabel.size());
    values_ = {take()};
  }
  if (!labels.empty() && labels.back() == kLossLabel) loss = take();
  if (std::ranges::all_of(labels, &std::string::empty)) labels.clear();
}

void Extras::Pack(Tensors& tensors, Labels& labels) const {
  TORCH_CHECK(returned.empty(),
              "only a loss function may leave open how the metric \"",
              returned.begin()->first, "\" is reduced");
  if (size() == 0) return;
  labels.resize(tensors.size());
  if (loss.defined()) {
    tensors.push_back(loss);
    labels.emplace_back(kLossLabel);
  }
  if (names_.empty()) return;
  tensors.push_back(at::cat(values_));
  labels.push_back(std::string(kMetricsLabel) + names_);
}

void Extras::AddLoss(const at::Tensor& more, AddedReduction reduction,
                     bool training) {
  if (is_of_trial) return;
  TORCH_CHECK(more.defined() && more.numel() == 1 && more.is_floating_point(),
              "an added loss must be one floating-point number, and is ",
              ToString(SpecOf(more)));
  TORCH_CHECK(!training || c10::GradMode::is_enabled(),
              "a loss was added where no graph is recorded, so it would have "
              "no gradient; under a checkpoint, pass use_reentrant=False");
  // A watch would take the rest for a mean that goes back into the rows.
  const at::RecordFunctionGuard unseen(false);
  if (reduction == AddedReduction::kAuto) {
    has_assumed_mean |= !has_reduction;
    TORCH_CHECK(
        has_reduction || ((!more.grad_fn() || IsPlainMean(more, first_node)) &&
                          !(watch != nullptr && watch->Doubts(more))),
        "an added loss is not plainly a mean over its microbatch's rows. Give "
        "add_loss its `reduction`: "
        "\"mean\" if it is one, \"sum\" for a sum, or \"loss\" if it reduces "
        "as the loss function does, as over the same labels");
    reduction = has_reduction ? AddedReduction::kLoss : AddedReduction::kMean;
  }
  const auto place = static_cast<int64_t>(reduction);
  const at::Tensor vector = at::constant_pad_nd(
      more.reshape(1).to(device,
                         at::promote_types(more.scalar_type(), at::kFloat)),
      {place, static_cast<int64_t>(AddedReduction::kSum) - place});
  loss = loss.defined() ? loss + vector : vector;
}

Tensors Extras::Join(const at::Tensor& own, int microbatch,
                     const Weigher& weigher) {
  if (!loss.defined()) return {own};
  Tensors terms = loss.unbind();
  terms[0] = own + terms[0];
  const double elements = weigher.count(Basis::kElements, microbatch);
  ReportTerm("added means", terms[1].detach() * elements,
             at::scalar_tensor(elements, at::kDouble));
  ReportTerm("added sums", terms[2], {});
  return terms;
}

void Extras::ReportTerm(std::string_view name, const at::Tensor& sum,
                        const at::Tensor& count) {
  Report(std::string(kSumOf).append(name), sum, MetricReduction::kSum);
  if (count.defined())
    Report(std::string(kCountOf).append(name), count, MetricReduction::kSum);
}

void Extras::Report(std::string_view name, const at::Tensor& value,
                    MetricReduction reduction) {
  TORCH_CHECK(value.defined() && value.numel() == 1, "the metric \"", name,
              "\" must be one number, and is ", ToString(SpecOf(value)));
  TORCH_CHECK(name.find('\n') == std::string_view::npos,
              "a metric's name must be one line");
  if (reduction == MetricReduction::kAuto) {
    Returned& entry = returned[std::string(name)];
    const at::Tensor copy = value.detach().to(at::kDouble, false, true);
    entry.value = entry.value.defined() ? entry.value + copy : copy;
    entry.is_integer =
        c10::isIntegralType(value.scalar_type(), /*includeBool=*/false);
  } else if (!is_of_trial) {
    names_ += reduction == MetricReduction::kMean ? 'm' : 's';
    names_.append(name).push_back('\n');
    values_.push_back(NumberOn(device, value).view(1));
  }
}

void Metrics::Add(const Extras& extras, int microbatch, int num_microbatches) {
  if (extras.names_.empty()) return;
  const at::Tensor all = at::cat(extras.values_);
  int64_t position = 0;
  for (const absl::string_view key :
       absl::StrSplit(extras.names_, '\n', absl::SkipEmpty())) {
    Tensors& values = values_[std::string(key)];
    values.resize(num_microbatches);
    at::Tensor& sum = values[microbatch];
    sum = sum.defined() ? sum + all[position] : all[position];
    ++position;
  }
}

std::string Metrics::Names() const {
  std::string names;
  for (const auto& entry : values_) absl::StrAppend(&names, entry.first, "\n");
  return names;
}

at::Tensor Metrics::TakeAddedLoss(std::map<std::string, at::Tensor>& reduced) {
  const std::string sum_of = absl::StrCat("s", kSumOf);
  at::Tensor total;
  for (auto next = reduced.lower_bound(sum_of);
       next != reduced.end() && next->first.starts_with(sum_of);
       next = reduced.erase(next)) {
    at::Tensor term = next->second;
    if (const auto count = reduced.extract(
            absl::StrCat("s", kCountOf, next->first.substr(sum_of.size()))))
      term = term / count.mapped().where(count.mapped() > 0, 1);
    total = total.defined() ? total + term : term;
  }
  return total;
}

std::map<std::string, at::Tensor> Metrics::Reduce(const Weigher& weigher) {
  std::map<std::string, at::Tensor> reduced;
  for (auto& [key, values] : std::exchange(values_, {})) {
    if (!IsMean(key))
      std::erase_if(values, [](const at::Tensor& t) { return !t.defined(); });
    reduced[key] = IsMean(key) ? weigher.Mean(values) : at::stack(values).sum();
  }
  return reduced;
}

}  // namespace pipeloom::internal

#include "executor/src/loss/metric_study.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "executor/src/run/layout.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// A number that the stage has reduced would stay as it is on more rows.
bool TakesOnlyRows(const LossCall& seen) {
  return seen.reaches.with_effects == 0 &&
         std::ranges::none_of(seen.outputs, [](const at::Tensor& output) {
           return IsSubclass(output) || (output.defined() && output.dim() == 0);
         });
}

}  // namespace

MetricStudy::MetricStudy(const ExecutorOptions& options, bool has_peers,
                         const Weigher& weigher, Account& account)
    : studies_(has_peers && options.reduction != Reduction::kMicrobatchMean),
      weigher_(weigher),
      account_(account),
      trial_(options.loss) {}

bool MetricStudy::WantsTrial(const NamedNumbers& returned, const Call& call) {
  Mode& mode = modes_[call.training ? 1 : 0];
  bool wants = std::has_single_bit(mode.call);
  if (weigher_.is_uneven()) wants |= !std::exchange(mode.has_been_uneven, true);
  for (const auto& [name, value] : returned) {
    const auto [entry, is_new] = mode.findings.try_emplace(name);
    Finding& finding = entry->second;
    finding.is_integer &=
        c10::isIntegralType(value.scalar_type(), /*includeBool=*/false);
    // One that stays 0 on a device must not hold up every step.
    wants |= is_new || (finding.may_be_mean && finding.may_be_sum &&
                        value.is_cpu() && value.item<double>() != 0);
  }
  return wants;
}

absl::Status MetricStudy::Observe(const NamedNumbers& returned,
                                  const LossCall& seen, const Call& call) {
  if (!studies_ || seen.microbatch >= call.active) return absl::OkStatus();
  if (!returned.empty()) tries_this_call_ |= WantsTrial(returned, call);
  if (!tries_this_call_) return absl::OkStatus();

  const c10::NoGradGuard no_grad;
  auto& findings = modes_[call.training ? 1 : 0].findings;
  std::set<std::string> tried;
  // The first shows the weights. The second tells a sum from a ratio that is 0
  // in the other microbatch, and needs none of the same length.
  for (const auto partner :
       {LossTrial::Partner::kPrevious, LossTrial::Partner::kItself}) {
    if (!TakesOnlyRows(seen)) break;
    const Account::Shield shield(account_);
    const auto result = trial_.Run(seen.outputs, partner, call);
    if (!result.ok() || result->both.recipe.is_random) continue;
    for (const auto& [name, value] : result->both.metrics) {
      if (!findings.contains(name)) continue;
      tried.insert(name);
      PIPELOOM_RETURN_IF_ERROR(Judge(name, *result, call));
    }
    // Without a previous one, it may have been beside itself already.
    if (!result->is_made_up && result->microbatches[0] == seen.microbatch)
      break;
  }
  for (const auto& [name, value] : returned) {
    Finding& finding = findings[name];
    if (tried.contains(name) || !finding.may_be_mean || !finding.may_be_sum)
      continue;
    finding.may_be_sum = false;
    if (weigher_.is_mean() && !finding.is_integer) continue;
    finding.may_be_mean = false;
    PIPELOOM_RETURN_IF_ERROR(Refuse(name,
                                    "it may be a count or a sum, and the "
                                    "function cannot be tried on more rows"));
  }
  return absl::OkStatus();
}

absl::Status MetricStudy::Judge(const std::string& name,
                                const TrialResult& result, const Call& call) {
  Finding& finding = modes_[call.training ? 1 : 0].findings[name];
  const double both = result.both.metrics.at(name).item<double>();
  Tensors by_microbatch(call.active);
  std::array<double, 2> parts = {};
  for (int index = 0; index < 2; ++index) {
    const auto found = result.parts[index].metrics.find(name);
    // Where it is left out, a sum is 0 and a mean is over nothing.
    const bool is_there = found != result.parts[index].metrics.end();
    if (is_there) parts[index] = found->second.item<double>();
    by_microbatch[result.microbatches[index]] =
        at::full({}, is_there ? parts[index] : std::nan(""),
                 result.both.value.options());
  }
  if (!std::isfinite(both) || !(finding.may_be_mean || finding.may_be_sum))
    return absl::OkStatus();
  const double mean = result.microbatches[0] == result.microbatches[1]
                          ? parts[1]
                          : weigher_.Mean(by_microbatch).item<double>();
  // The function may have rounded it to 16 bits, and returned a double. A mean
  // over nothing is NaN, which fmax leaves out.
  const double allowed = (result.both.precision < 1e-3 ? 2e-5 : 2e-2) *
                         std::fmax(std::abs(parts[0]), std::abs(parts[1]));
  finding.may_be_mean &= std::abs(both - mean) <= allowed;
  finding.may_be_sum &= std::abs(both - parts[0] - parts[1]) <= allowed;
  if (finding.may_be_mean || finding.may_be_sum) return absl::OkStatus();
  return Refuse(
      name,
      absl::StrFormat(
          "it is neither a sum nor a mean that is weighed like the "
          "loss, as where two microbatches give %g and %g, and together %g",
          parts[0], parts[1], both));
}

// A run that is under way is not ended for the sake of its log.
absl::Status MetricStudy::Refuse(const std::string& name,
                                 const std::string& why) const {
  const std::string text = absl::StrCat(
      "cannot tell what the metric \"", name,
      "\", which the loss function returns, would be for the whole batch: ",
      why,
      ". Give report() the sums that it is made of, and work it out from "
      "those; or give it the metric itself, for the mean of the microbatches'");
  if (modes_[0].call + modes_[1].call == 2)
    return absl::InvalidArgumentError(text);
  TORCH_WARN(text, ". From now on it is NaN");
  return absl::OkStatus();
}

Metrics::Doubts MetricStudy::DoubtsOf(const std::string& name,
                                      const Call& call) const {
  const auto& findings = modes_[call.training ? 1 : 0].findings;
  const auto found = findings.find(name);
  if (found == findings.end()) return {.of_sum = 1};
  // Where nothing else speaks against either, the type decides.
  constexpr double kHunch = 1e-9;
  const Finding& finding = found->second;
  return {.of_mean = !finding.may_be_mean ? 1
                     : finding.is_integer ? kHunch
                                          : 0,
          .of_sum = finding.may_be_sum ? 0.0 : 1.0};
}

void MetricStudy::EndCall(const Call& call) {
  trial_.Clear();
  tries_this_call_ = false;
  ++modes_[call.training ? 1 : 0].call;
}

}  // namespace pipeloom::internal

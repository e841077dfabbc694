#include "executor/src/loss/metric_study.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "executor/src/run/layout.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

absl::Status RefuseMetric(const std::string& name, const std::string& why) {
  return absl::InvalidArgumentError(absl::StrCat(
      "cannot tell what the metric \"", name,
      "\", which the loss function returns, would be for the whole batch: ",
      why,
      ". Give it to report(), as a mean or a sum of the microbatches'; for a "
      "ratio, report both its parts"));
}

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

bool MetricStudy::WantsTrial(const Finding& finding,
                             const at::Tensor& value) const {
  if (finding.first_call == calls_) return true;
  if (!finding.may_be_mean || !finding.may_be_sum) return false;
  // One that stays 0 on a device must not hold up every step.
  return (value.is_cpu() || std::has_single_bit(calls_)) &&
         value.item<double>() != 0;
}

absl::Status MetricStudy::Observe(const NamedNumbers& returned,
                                  const LossCall& seen, const Call& call) {
  if (!studies_ || seen.microbatch >= call.active) return absl::OkStatus();
  std::vector<std::string> open;
  for (const auto& [name, value] : returned) {
    Finding& finding =
        findings_.try_emplace(name, Finding{calls_}).first->second;
    finding.is_integer &=
        c10::isIntegralType(value.scalar_type(), /*includeBool=*/false);
    if (WantsTrial(finding, value)) open.push_back(name);
  }
  if (open.empty()) return absl::OkStatus();

  const c10::NoGradGuard no_grad;
  absl::StatusOr<TrialResult> result = absl::FailedPreconditionError("");
  if (TakesOnlyRows(seen)) {
    const Account::Shield shield(account_);
    result = trial_.Run(seen.outputs, LossTrial::Partner::kPrevious, call);
    // Microbatches of other lengths cannot be joined.
    if (!result.ok())
      result = trial_.Run(seen.outputs, LossTrial::Partner::kItself, call);
  }
  for (const std::string& name : open) {
    Finding& finding = findings_[name];
    if (result.ok() && !result->both.is_random &&
        result->both.metrics.contains(name)) {
      PIPELOOM_RETURN_IF_ERROR(Judge(name, *result, call));
    } else if (finding.may_be_mean && finding.may_be_sum) {
      if (finding.is_integer || !weigher_.is_mean()) {
        return RefuseMetric(
            name,
            "it may be a count or a sum, and the function cannot "
            "be tried on more rows");
      }
      finding.may_be_sum = false;
    }
  }
  return absl::OkStatus();
}

absl::Status MetricStudy::Judge(const std::string& name,
                                const TrialResult& result, const Call& call) {
  Tensors by_microbatch(call.active);
  std::vector<double> parts;
  for (int index = 0; index < 2; ++index) {
    const auto found = result.parts[index].metrics.find(name);
    if (found == result.parts[index].metrics.end()) return absl::OkStatus();
    parts.push_back(found->second.item<double>());
    by_microbatch[result.microbatches[index]] =
        at::full({}, parts.back(), result.both.value.options());
  }
  const double both = result.both.metrics.at(name).item<double>();
  // Either may be a mean over nothing.
  if (!std::isfinite(both + parts[0] + parts[1])) return absl::OkStatus();
  const double mean = result.microbatches[0] == result.microbatches[1]
                          ? parts[1]
                          : weigher_.Mean(by_microbatch).item<double>();
  // The function may have rounded it to 16 bits, and returned a double.
  const double allowed = (result.both.precision < 1e-3 ? 1e-5 : 1e-2) *
                         (std::abs(parts[0]) + std::abs(parts[1]));
  Finding& finding = findings_[name];
  finding.may_be_mean &= std::abs(both - mean) <= allowed;
  finding.may_be_sum &= std::abs(both - parts[0] - parts[1]) <= allowed;
  if (finding.may_be_mean || finding.may_be_sum) return absl::OkStatus();
  return RefuseMetric(
      name, absl::StrFormat("two microbatches give %g and %g, and together %g, "
                            "which is neither their sum nor a mean that is "
                            "weighed like the loss",
                            parts[0], parts[1], both));
}

MetricReduction MetricStudy::ReductionOf(const std::string& name) const {
  const auto found = findings_.find(name);
  if (found == findings_.end()) return MetricReduction::kMean;
  // Either suits a 0, and a replica that has seen more is likeliest to agree.
  const Finding& finding = found->second;
  return finding.may_be_sum && (finding.is_integer || !finding.may_be_mean)
             ? MetricReduction::kSum
             : MetricReduction::kMean;
}

void MetricStudy::EndCall() {
  trial_.Clear();
  ++calls_;
}

}  // namespace pipeloom::internal

#include "executor/src/loss/metric_study.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <ranges>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "executor/src/run/layout.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// A number that the stage has reduced would stay as it is on more rows.
bool HasNumber(const Tensors& outputs) {
  return std::ranges::any_of(outputs, [](const at::Tensor& output) {
    return output.defined() && output.dim() == 0;
  });
}

bool FitsSixteenBits(double number) {
  const auto single = static_cast<float>(number);
  return c10::BFloat16(single) == number || c10::Half(single) == number;
}

}  // namespace

MetricStudy::MetricStudy(const ExecutorOptions& options, bool has_peers,
                         const Weigher& weigher, Account& account,
                         c10::Device device)
    : has_peers_(has_peers),
      studies_(has_peers && options.reduction != Reduction::kMicrobatchMean),
      weigher_(weigher),
      account_(account),
      device_(device),
      trial_(options.loss) {}

MetricSeries MetricStudy::Finding::Learn(std::vector<Returned> parts) {
  MatchItems(parts);
  std::set<double> of_host;
  for (const Returned& part : parts) {
    if (!part.equal_items.empty())
      of_host.insert(part.value.nan_to_num().item<double>());
  }
  for (const Returned& part : parts) {
    // One value alone may equal an item by chance.
    divides |= part.mean() != nullptr && of_host.size() != 1;
    seems_sum |= part.is_integer || (part.reading && part.mean() == nullptr);
  }
  return {std::move(parts), divides};
}

bool MetricStudy::Watches(const Call& call) const {
  const Mode& mode = modes_[call.training ? 1 : 0];
  return studies_ && (mode.call == 1 || !mode.findings.empty());
}

bool MetricStudy::WantsTrial(const ReturnedMetrics& returned,
                             const Call& call) {
  Mode& mode = ModeOf(call);
  bool wants = std::has_single_bit(mode.call);
  if (weigher_.is_uneven()) wants |= !std::exchange(mode.has_been_uneven, true);
  for (const auto& [name, metric] : returned) {
    const auto [entry, is_new] = mode.findings.try_emplace(name);
    const Finding& finding = entry->second;
    // One that stays 0 on a device must not hold up every step.
    wants |= is_new || (finding.is_open() && metric.value.is_cpu() &&
                        metric.value.item<double>() != 0);
  }
  return wants;
}

absl::Status MetricStudy::Observe(ReturnedMetrics returned,
                                  const LossCall& seen, const Call& call) {
  stage_gives_a_number_ = HasNumber(seen.outputs);
  if (seen.microbatch >= call.active) return absl::OkStatus();
  const c10::NoGradGuard no_grad;
  for (auto& [name, metric] : returned) {
    if (seen.watch) metric.Read(*seen.watch);
    by_microbatch_[name].resize(call.active);
    by_microbatch_[name][seen.microbatch] = metric;
  }
  if (!studies_) return absl::OkStatus();
  if (!returned.empty()) tries_this_call_ |= WantsTrial(returned, call);
  const bool can_try = seen.reaches.with_effects == 0 &&
                       !stage_gives_a_number_ &&
                       std::ranges::none_of(seen.outputs, IsSubclass);
  using enum LossTrial::Partner;
  const auto is_in_doubt = [&](const auto& entry) {
    return IsInDoubt(entry.first, seen.microbatch, call);
  };
  if (can_try && tries_this_call_) {
    // The first shows the weights. The second tells a sum from a ratio that is
    // 0 in the other microbatch, and needs none of the same length.
    PIPELOOM_RETURN_IF_ERROR(Try(seen, {kPrevious, kItself}, call));
  } else if (can_try && !has_tried_a_doubt_ &&
             std::ranges::any_of(returned, is_in_doubt)) {
    has_tried_a_doubt_ = true;
    PIPELOOM_RETURN_IF_ERROR(Try(seen, {kMadeUp}, call));
  }
  for (const auto& [name, metric] : returned) {
    if (!ModeOf(call).findings[name].has_been_tried)
      PIPELOOM_RETURN_IF_ERROR(Read(name, metric, seen.microbatch, call));
  }
  return absl::OkStatus();
}

// Either way the host has looked at the data, and so has waited already.
bool MetricStudy::IsInDoubt(const std::string& name, int microbatch,
                            const Call& call) {
  const Finding& finding = ModeOf(call).findings[name];
  if (microbatch == 0 ||
      !(finding.may_be[kAsOwnMean] || finding.may_be[kLikeTheLoss]))
    return false;
  const Returned& now = by_microbatch_[name][microbatch];
  const Returned& before = by_microbatch_[name][microbatch - 1];
  if (!before.value.defined()) return false;
  // A 0 that stands in for a mean may weigh nothing, or as much as any other.
  if (now.may_divide() || before.may_divide())
    return now.may_divide() != before.may_divide();
  return now.value.is_cpu() && before.value.is_cpu() &&
         !now.value.equal(before.value);
}

absl::Status MetricStudy::Try(
    const LossCall& seen, std::initializer_list<LossTrial::Partner> partners,
    const Call& call) {
  for (const LossTrial::Partner partner : partners) {
    const Account::Shield shield(account_);
    const auto result = trial_.Run(seen, partner, call);
    if (!result.ok() || result->both.recipe.is_random) continue;
    for (const auto& entry : result->both.metrics) {
      if (ModeOf(call).findings.contains(entry.first))
        PIPELOOM_RETURN_IF_ERROR(Judge(entry.first, *result, call));
    }
    // Without a previous one, it may have been beside itself already.
    if (!result->is_made_up && result->microbatches[0] == seen.microbatch)
      break;
  }
  return absl::OkStatus();
}

absl::Status MetricStudy::Judge(const std::string& name,
                                const TrialResult& result, const Call& call) {
  Finding& finding = ModeOf(call).findings[name];
  finding.has_been_tried = true;
  const double both = result.both.metrics.at(name).value.item<double>();
  if (!std::isfinite(both) || finding.is_refused()) return absl::OkStatus();
  const at::Tensor all_counts = weigher_.Counts(device_);
  std::vector<Returned> seen;
  std::vector<double> rows;
  Tensors counts;
  std::array<double, 2> parts = {};
  bool is_left_out = false;
  for (int index = 0; index < 2; ++index) {
    const int microbatch = result.microbatches[index];
    rows.push_back(weigher_.count(Basis::kRows, microbatch));
    counts.push_back(all_counts[microbatch]);
    const auto found = result.parts[index].metrics.find(name);
    if (found != result.parts[index].metrics.end()) {
      seen.push_back(found->second);
      parts[index] = found->second.value.item<double>();
      continue;
    }
    // Where it is left out, only what it divides by can weigh the rest.
    seen.emplace_back();
    is_left_out = true;
    finding.may_be[kLikeTheLoss] &= counts.back().item<double>() == 0;
  }
  // A trial's watch may read what that of the real calls does not.
  const auto real = by_microbatch_.find(name);
  if (!finding.divides &&
      (real == by_microbatch_.end() ||
       std::ranges::none_of(real->second, &Returned::may_divide))) {
    for (Returned& part : seen) {
      if (part.may_divide()) part = {part.value};
    }
  }
  const MetricSeries pair = finding.Learn(std::move(seen));
  finding.may_be[kAsOwnMean] &=
      !is_left_out || std::ranges::any_of(pair.parts, &Returned::mean) ||
      pair.divides;
  const at::Tensor values =
      ValuesByWay(TallyMetrics({pair}, rows, at::stack(counts)))[0].cpu();
  // The function may have rounded it to 16 bits, and returned a double.
  const bool may_be_short = pair.parts[1].reading || FitsSixteenBits(both);
  const double precision = result.both.precision < 1e-3 ? 2e-5
                           : may_be_short               ? 2e-2
                                                        : 1e-3;
  // A mean over nothing is NaN, which fmax leaves out.
  const double allowed =
      precision * std::fmax(std::abs(parts[0]), std::abs(parts[1]));
  for (int way = 0; way < kNumWays; ++way)
    finding.may_be[way] &=
        std::abs(both - values[way].item<double>()) <= allowed;
  if (!finding.is_refused()) return absl::OkStatus();
  return Refuse(name,
                absl::StrFormat("it is neither a sum nor a mean, as where two "
                                "microbatches give %g and %g, and together %g",
                                parts[0], parts[1], both),
                /*may_fail=*/true);
}

absl::Status MetricStudy::Read(const std::string& name, const Returned& metric,
                               int microbatch, const Call& call) {
  Finding& finding = ModeOf(call).findings[name];
  if (finding.is_refused()) return absl::OkStatus();
  const auto is_plain = [&](const Reading& reading) {
    const LossShape& shape = reading.shape;
    const double divisor = shape.means.empty() ? -1 : shape.means[0].count;
    // A constant would look just like any other number of the host's.
    return shape.doubt == Doubt::kNone &&
           (!shape.has_factor ||
            divisor == weigher_.count(Basis::kRows, microbatch) ||
            divisor == weigher_.count(Basis::kElements, microbatch));
  };
  if ((metric.reading && is_plain(*metric.reading)) ||
      std::ranges::any_of(metric.equal_items | std::views::values, is_plain))
    return absl::OkStatus();
  finding.may_be = {};
  // A model's author may have put it there, and not the trainer's.
  return Refuse(name,
                "its operators show no plain sum or mean, and it cannot be "
                "tried on more rows",
                /*may_fail=*/!metric.is_of_stage);
}

// A run that is under way is not ended for the sake of its log.
absl::Status MetricStudy::Refuse(const std::string& name,
                                 const std::string& why, bool may_fail) const {
  const std::string text = absl::StrCat(
      "cannot tell what the metric \"", name,
      "\", which comes beside the loss, would be for the whole batch: ", why,
      ". Give report() the sums that it is made of, and work it out from "
      "those; or give it the metric itself, for the mean of the microbatches'");
  if (may_fail && modes_[0].call + modes_[1].call == 2)
    return absl::InvalidArgumentError(text);
  TORCH_WARN(text, ". From now on it is NaN");
  return absl::OkStatus();
}

Doubts MetricStudy::DoubtsOf(const Finding& finding) const {
  if (!has_peers_) return {0, 1, 1};
  if (!studies_) return {1, 1, 0};
  // Where no trial has told them apart, the operators or the type decide.
  constexpr double kHunch = 1e-9;
  Doubts doubts = finding.divides     ? Doubts{2 * kHunch, 0, kHunch}
                  : finding.seems_sum ? Doubts{0, 3 * kHunch, 2 * kHunch}
                                      : Doubts{2 * kHunch, kHunch, 0};
  for (int way = 0; way < kNumWays; ++way) {
    if (!finding.may_be[way]) doubts[way] = 1;
  }
  return doubts;
}

std::vector<std::string> MetricStudy::Names() const {
  const auto names = by_microbatch_ | std::views::keys;
  return {names.begin(), names.end()};
}

at::Tensor MetricStudy::EndCall(const Call& call) {
  trial_.EndCall();
  tries_this_call_ = has_tried_a_doubt_ = false;
  ++ModeOf(call).call;
  std::vector<MetricSeries> metrics;
  for (auto& [name, parts] : std::exchange(by_microbatch_, {})) {
    Finding& finding = ModeOf(call).findings[name];
    metrics.push_back(finding.Learn(std::move(parts)));
    metrics.back().doubts = DoubtsOf(finding);
  }
  if (metrics.empty()) return {};
  std::vector<double> rows(call.active);
  for (int index = 0; index < call.active; ++index)
    rows[index] = weigher_.count(Basis::kRows, index);
  return TallyMetrics(metrics, rows, weigher_.Counts(device_));
}

}  // namespace pipeloom::internal

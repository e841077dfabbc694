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

// Whether it divides by a tensor, or is a mean over what has been picked.
bool CountsData(const Reading& reading) {
  return std::ranges::any_of(reading.shape.means, [](const MeanTerm& term) {
    return term.factor.defined() ||
           (term.over_selection && !term.first_divisor);
  });
}

// A loop over the rows has more means for more rows, and none is its divisor.
bool AddsMeans(const Returned& part, const Returned& both) {
  const auto most = [](const Returned& each) {
    size_t means = 0;
    for (const Reading& reading : each.readings)
      means = std::max(means, reading.shape.means.size());
    return means;
  };
  return !part.is_zero() && !both.is_zero() && most(part) != most(both);
}

bool FitsSixteenBits(double number) {
  const auto single = static_cast<float>(number);
  return c10::BFloat16(single) == number || c10::Half(single) == number;
}

}  // namespace

MetricStudy::MetricStudy(const ExecutorOptions& options, bool has_peers,
                         const Weigher& weigher, Account& account, Audit& audit,
                         c10::Device device)
    : has_peers_(has_peers),
      studies_(has_peers && options.reduction != Reduction::kMicrobatchMean),
      weigher_(weigher),
      account_(account),
      audit_(audit),
      device_(device),
      trial_(options.loss) {}

MetricSeries MetricStudy::Finding::Learn(std::vector<Returned> parts,
                                         const std::vector<double>& rows) {
  const bool is_blank = !matcher.Match(parts);
  std::set<double> of_host;
  for (const Returned& part : parts) {
    if (!part.equal_items.empty() && !part.is_zero())
      of_host.insert(part.value.nan_to_num().item<double>());
  }
  for (size_t index = 0; index < parts.size(); ++index) {
    const std::vector<Reading>& readings = parts[index].readings;
    // A guard's 0 may be an integer.
    if (parts[index].is_zero() && (is_blank || readings.empty())) continue;
    const auto all = [&](auto holds) {
      return !readings.empty() && std::ranges::all_of(readings, holds);
    };
    const auto is_size = [](const Reading& each) {
      return each.divides() && !CountsData(each) &&
             !each.division.by_statistic && !each.division.may_be_floored;
    };
    const auto is_data = [&](const Reading& each) {
      return CountsData(each) || (each.divides() && !is_size(each) &&
                                  each.shape.means[0].count != rows[index]);
    };
    // One value alone may equal an item by chance.
    divides |= all(&Reading::divides) && of_host.size() != 1;
    divides_by_size |= all(is_size);
    divides_by_data |= all(is_data);
    seems_sum |= parts[index].is_integer ||
                 std::ranges::any_of(readings, &Reading::sums);
  }
  return {std::move(parts), static_cast<const MetricFacts&>(*this), is_blank};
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
    if (seen.watch) metric.Read(*seen.watch, call.microbatch(seen.microbatch));
    by_microbatch_[name].resize(call.active);
    by_microbatch_[name][seen.microbatch] = metric;
  }
  if (!studies_) return absl::OkStatus();
  if (!returned.empty()) tries_this_call_ |= WantsTrial(returned, call);
  const bool can_try = seen.reaches.with_effects == 0 &&
                       !stage_gives_a_number_ &&
                       std::ranges::none_of(seen.outputs, IsSubclass);
  using enum LossTrial::Partner;
  if (can_try && tries_this_call_) {
    // The first shows the weights. The second tells a sum from a ratio that is
    // 0 in the other microbatch, and needs none of the same length.
    PIPELOOM_RETURN_IF_ERROR(
        Try(seen, {weigher_.is_lone() ? kMadeUp : kPrevious, kItself}, call));
  } else if (can_try) {
    bool has_doubt = false;
    for (const std::string& name : by_microbatch_ | std::views::keys)
      has_doubt |= IsInDoubt(name, seen.microbatch, call);
    if (has_doubt) PIPELOOM_RETURN_IF_ERROR(Try(seen, {kMadeUp}, call));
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
  Finding finding = ModeOf(call).findings[name];
  if (microbatch == 0 || !finding.is_mean()) return false;
  const std::vector<Returned>& all = by_microbatch_[name];
  std::vector<Returned> pair = {all[microbatch - 1], all[microbatch]};
  if (std::ranges::all_of(all, &Returned::is_zero)) return false;
  finding.matcher.Match(pair);
  const auto is_read = [&](const Returned& part) {
    return finding.may_be[kAsOwnMean] &&
           std::ranges::any_of(part.readings, &Reading::divides);
  };
  const auto rows = [&](int index) {
    return weigher_.count(Basis::kRows, microbatch - 1 + index);
  };
  if (is_read(pair[0]) || is_read(pair[1])) {
    // A 0 that stands in for a mean may weigh nothing, or as much as any other.
    return HasRivalDivisors(pair[0], rows(0), finding) ||
           HasRivalDivisors(pair[1], rows(1), finding) ||
           (is_read(pair[0]) != is_read(pair[1]) &&
            tried_doubts_.insert(name).second);
  }
  std::array<double, 2> values = {};
  for (int index = 0; index < 2; ++index) {
    if (pair[index].is_zero()) continue;
    if (!pair[index].value.is_cpu()) return false;
    values[index] = pair[index].value.item<double>();
  }
  if (values[0] == values[1]) return false;
  if (tried_doubts_.insert(name).second) return true;
  if (!finding.may_be[kByRows] || !finding.may_be[kLikeTheLoss]) return false;
  const at::Tensor counts = weigher_.Counts(device_).cpu();
  return !IsNear(counts[microbatch - 1].item<double>() * rows(1),
                 counts[microbatch].item<double>() * rows(0), 1e-9);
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
    seen.emplace_back();
    finding.may_be[kLikeTheLoss] &= counts.back().item<double>() == 0;
  }
  seen.push_back(result.both.metrics.at(name));
  // A trial's watch may read what that of the real calls does not.
  const auto real = by_microbatch_.find(name);
  if (!finding.divides && real != by_microbatch_.end() &&
      !std::ranges::all_of(real->second, &Returned::is_zero) &&
      std::ranges::none_of(real->second, &Returned::may_divide)) {
    for (Returned& part : seen) {
      if (part.may_divide()) part = {part.value};
    }
  }
  MetricSeries pair =
      finding.Learn(std::move(seen), {rows[0], rows[1], rows[0] + rows[1]});
  finding.may_be[kAsOwnMean] &= !AddsMeans(pair.parts[0], pair.parts[2]) &&
                                !AddsMeans(pair.parts[1], pair.parts[2]);
  pair.parts.pop_back();
  const at::Tensor values =
      ValuesByWay(TallyMetrics({pair}, rows, at::stack(counts)))[0].cpu();
  // The function may have rounded it to 16 bits, and returned a double.
  const bool may_be_short =
      !pair.parts[1].readings.empty() || FitsSixteenBits(both);
  const double precision = result.both.precision < 1e-3 ? 2e-5
                           : may_be_short               ? 2e-2
                                                        : 1e-3;
  // A mean over nothing is NaN, which fmax leaves out.
  const double allowed =
      precision * std::fmax(std::abs(parts[0]), std::abs(parts[1]));
  const auto fits = [&](int64_t way) {
    return std::abs(both - values[way].item<double>()) <= allowed;
  };
  for (int64_t way = 0; way < kNumWays; ++way)
    finding.may_be[way] &= fits(way) || (way == kAsOwnMean && fits(kNumWays));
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
    // A mean times its rows is a sum.
    return shape.doubt == Doubt::kNone &&
           std::ranges::count(shape.multipliers,
                              weigher_.count(Basis::kRows, microbatch)) == 0 &&
           (!shape.has_factor ||
            divisor == weigher_.count(Basis::kRows, microbatch) ||
            divisor == weigher_.count(Basis::kElements, microbatch));
  };
  if (std::ranges::any_of(metric.readings, is_plain) ||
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

std::vector<std::string> MetricStudy::Names() const {
  const auto names = by_microbatch_ | std::views::keys;
  return {names.begin(), names.end()};
}

at::Tensor MetricStudy::EndCall(const Call& call) {
  trial_.EndCall();
  tries_this_call_ = false;
  tried_doubts_.clear();
  ++ModeOf(call).call;
  std::vector<double> rows(call.active);
  for (int index = 0; index < call.active; ++index)
    rows[index] = weigher_.count(Basis::kRows, index);
  std::vector<MetricSeries> metrics;
  for (auto& [name, parts] : std::exchange(by_microbatch_, {})) {
    metrics.push_back(
        ModeOf(call).findings[name].Learn(std::move(parts), rows));
    if (studies_) continue;
    metrics.back().facts.may_be = {};
    metrics.back().facts.may_be[has_peers_ ? kLikeTheLoss : kAsSum] = true;
  }
  if (metrics.empty()) return {};
  return TallyMetrics(metrics, rows, weigher_.Counts(device_));
}

void MetricStudy::NoteDoubts(const std::vector<std::string>& names,
                             const at::Tensor& is_in_doubt, const Call& call) {
  if (!studies_) return;
  const auto note = [names,
                     &mode = ModeOf(call)](absl::Span<const double> known) {
    for (size_t index = 0; index < names.size(); ++index) {
      if (known[index] == 0 ||
          std::exchange(mode.findings[names[index]].has_been_in_doubt, true))
        continue;
      TORCH_WARN("the metric \"", names[index],
                 "\", which comes beside the loss, is NaN until trials show "
                 "what weighs its microbatches and replicas. Return it as a "
                 "tensor that is a sum, or a sum over a count");
    }
    return absl::OkStatus();
  };
  audit_.Fetch(is_in_doubt.to(at::kDouble), note).IgnoreError();
}

}  // namespace pipeloom::internal

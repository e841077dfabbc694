#include "executor/src/loss/divisors.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "executor/src/loss/weigher.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// One microbatch's divisor of one term, as far as the host knows it.
struct Divisor {
  int microbatch;
  int term;
  double count;
  double precision;
  bool has_factor;
  // The loss shows none, and the rows stand in.
  bool is_assumed;
  // The most that it may be with nothing to count: 1 times any constant beside
  // it if it divides by hand, and otherwise 0.
  double floor;
  // The loss has had no term.
  bool is_void;
};

double FloorOf(const MeanTerm& term) {
  if (term.over_labels) return 0;
  if (term.factor.defined() && term.first_divisor)
    return std::max(term.count, 1.0);
  return term.is_assumed || term.first_divisor || term.factor.defined() ? 1 : 0;
}

// Fails unless each term's divisors are in proportion to `counts`, and the
// first's equal them if `exact`. Returns one number that moves with each ratio.
absl::StatusOr<std::optional<double>> CommonRatio(
    const std::vector<Divisor>& divisors, absl::Span<const double> factors,
    absl::Span<const double> counts, bool exact) {
  std::map<int, double> ratios;
  if (exact) ratios[0] = 1;
  for (const Divisor& each : divisors) {
    const double divisor = each.count * (each.has_factor ? factors[0] : 1);
    if (each.has_factor) factors.remove_prefix(1);
    const double count = counts[each.microbatch];
    if (count < 0) {
      return AskForReduction(absl::StrFormat(
          "in microbatch %d its mask adds up to %g", each.microbatch, count));
    }
    if (each.is_void && count > 0) {
      return AskForReduction(
          absl::StrFormat("in microbatch %d it is 0 by a branch, and yet has "
                          "%g rows, elements or labels to count",
                          each.microbatch, count));
    }
    if (count == 0
            ? divisor <= each.floor
            : IsNear(ratios.emplace(each.term, divisor / count).first->second,
                     divisor / count, each.precision)) {
      continue;
    }
    if (each.is_assumed) {
      return AskForReduction(
          "its graph shows no divisor, and some rows have more labels or "
          "elements than others");
    }
    return AskForReduction(absl::StrFormat(
        "in microbatch %d a term divides by %g, and not by the %g that would "
        "be in proportion to its %g rows, elements or labels. A term that goes "
        "by the rows, beside one that does not, can be given to add_loss()",
        each.microbatch, divisor,
        count * (ratios.contains(each.term) ? ratios[each.term] : 1), count));
  }
  if (!ratios.contains(0)) return std::nullopt;
  double product = 1;
  for (const auto& [term, ratio] : ratios)
    product *= std::pow(std::abs(ratio), 1 / std::sqrt(term + 1));
  return product;
}

}  // namespace

absl::Status AskForReduction(const std::string& why) {
  return absl::InvalidArgumentError(absl::StrCat(
      "cannot tell how the loss function would weigh the whole batch: ", why,
      ". Set `reduction`: \"mean\" for a mean over rows, \"token_mean\" for "
      "one over the labels that are not negative, with `count` if it shifts, "
      "masks or weighs them in any other way, \"total\" for a sum, or "
      "\"per_token\". If its rows act on each other, none of these is the "
      "whole batch's loss, and \"microbatch_mean\" lets it see one microbatch "
      "at a time, which must then hold whole pairs if it pairs rows"));
}

absl::Status AskForReductionIf(const at::Tensor& flag, std::string why,
                               Audit& audit) {
  return audit.Require(flag.to(at::kDouble).view(1),
                       [why = std::move(why)](absl::Span<const double> known) {
                         return known[0] == 0 ? absl::OkStatus()
                                              : AskForReduction(why);
                       });
}

absl::Status RefuseOtherFactors() {
  return AskForReduction(
      "it scales a term by another number in some microbatches");
}

absl::Status RefuseOtherDivisors() {
  return AskForReduction("it divides by other things on other replicas");
}

void Divisors::AddDivision(int microbatch, const Division& division) {
  if (division.is_floored.defined())
    floors_.emplace_back(microbatch, division.is_floored);
  if (division.has_dividend.defined())
    dividends_.emplace_back(microbatch, division.has_dividend);
}

size_t Divisors::most_terms() const {
  size_t most = 0;
  for (const auto& terms : observed_)
    most = std::max(most, terms ? terms->size() : 0);
  return most;
}

absl::Status Divisors::Check(Flags flags, const Counts& counts, bool is_empty,
                             const char* why) {
  for (auto& [microbatch, flag] : flags) {
    if (counts.on_device.defined()) {
      const at::Tensor count = counts.on_device[microbatch];
      flag = flag & (is_empty ? count.eq(0) : count.gt(0));
    } else if ((counts.on_host[microbatch] == 0) != is_empty) {
      continue;
    }
    PIPELOOM_RETURN_IF_ERROR(AskForReductionIf(
        flag, absl::StrCat("in microbatch ", microbatch, " ", why), *audit_));
  }
  return absl::OkStatus();
}

absl::Status Divisors::Compare(const Counts& counts) {
  PIPELOOM_RETURN_IF_ERROR(
      Check(std::exchange(floors_, {}), counts, /*is_empty=*/false,
            "it may raise a count of the data, as max(1, positives) and "
            "`positives + 1` do, by more than the whole batch's"));
  PIPELOOM_RETURN_IF_ERROR(
      Check(std::exchange(dividends_, {}), counts, /*is_empty=*/true,
            "it has nothing to count, and yet a sum to divide by that, as a "
            "detector has for an image without objects"));
  ratio_.reset();
  std::vector<Divisor> divisors;
  Tensors factors;
  const bool has_terms = most_terms() > 0;
  for (int index = 0; index < observed_.size(); ++index) {
    auto terms = std::exchange(observed_[index], std::nullopt);
    if (!terms) continue;
    const bool is_void = terms->empty();
    if (is_void) terms->push_back({.count = 0});
    int position = 0;
    for (const MeanTerm& term : *terms) {
      Divisor& divisor = divisors.emplace_back(
          Divisor{index, position++, term.count, term.precision,
                  term.factor.defined() && !term.factor.is_cpu(),
                  term.is_assumed, FloorOf(term), is_void});
      if (divisor.has_factor) {
        factors.push_back(term.factor.to(at::kDouble).view(1));
      } else if (term.factor.defined()) {
        divisor.count *= term.factor.item<double>();
      }
    }
  }
  if (!has_terms) return absl::OkStatus();
  if (counts.are_exact) ratio_ = 1;
  const bool on_device = counts.on_device.defined();
  if (on_device) factors.push_back(counts.on_device);
  at::Tensor values =
      factors.empty() ? at::empty({0}, at::kDouble) : at::cat(factors);
  if (counts.wants_ratio) values = values.cpu();
  return audit_->Require(
      values, [divisors, on_device, size = observed_.size(),
               on_host = counts.on_host, exact = counts.are_exact,
               wanted = counts.wants_ratio ? &ratio_ : nullptr](
                  absl::Span<const double> known) {
        const auto ratio = CommonRatio(
            divisors, known, on_device ? known.last(size) : on_host, exact);
        if (wanted != nullptr && ratio.ok()) *wanted = *ratio;
        return ratio.status();
      });
}

}  // namespace pipeloom::internal

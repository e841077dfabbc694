#include "executor/src/loss/trial_result.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "executor/src/autograd/backward_pass.h"
#include "executor/src/gradients/account.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

// Keeps a mean's gradient from vanishing in float16.
constexpr double kTrialScale = 1024;

enum Figure { kFirstLoss, kSecondLoss, kBoth, kWeighted, kReach, kLeaves };
// These follow for each leaf.
enum LeafFigure { kError, kNorm, kMayCancel, kPerLeaf };

double RoundingOf(c10::ScalarType type) {
  return IsShort(type) ? 2e-2 : type == at::kDouble ? 1e-6 : 1e-4;
}

at::Tensor NormOf(const at::Tensor& tensor, double order) {
  return at::linalg_vector_norm(
             tensor, order, std::nullopt, false,
             at::promote_types(tensor.scalar_type(), at::kFloat))
      .to(at::kDouble)
      .div_(kTrialScale);
}

// Undefined if there is none, or none that is an ordinary tensor.
at::Tensor PlainGradient(const TrialLoss& loss, const at::Tensor& leaf) {
  const at::Tensor gradient = loss.gradients.Of(leaf);
  return gradient.defined() && !IsSubclass(gradient) &&
                 gradient.layout() == at::kStrided
             ? gradient
             : at::Tensor();
}

}  // namespace

TrialLoss TrialLoss::Of(const at::Tensor& loss, const Tensors& outputs,
                        uint64_t first_node, bool has_rounded) {
  TrialLoss result = {.value = loss.detach().reshape({}).to(at::kDouble),
                      .precision = RoundingOf(loss.scalar_type())};
  for (const at::Tensor& output : outputs) {
    // An accelerator's products may have fewer bits than their type.
    if (output.defined() && loss.scalar_type() != at::kDouble &&
        (!output.is_cpu() || has_rounded || IsShort(output.scalar_type())))
      result.precision = std::max(result.precision, 1e-3);
  }
  double coarsest = result.precision;
  bool has_product = false;
  bool has_kink = false;
  const auto visit = [&](torch::autograd::Node& node) {
    for (uint32_t index = 0; index < node.num_inputs(); ++index) {
      if (node.input_metadata(index).was_default_constructed()) continue;
      const auto type = node.input_metadata(index).dtype().toScalarType();
      coarsest = std::max(coarsest, RoundingOf(type));
    }
    const bool is_hidden = !IsBuiltIn(node);
    const c10::DeviceType device = loss.device().type();
    if (is_hidden && at::autocast::is_autocast_enabled(device))
      coarsest = std::max(coarsest,
                          RoundingOf(at::autocast::get_autocast_dtype(device)));
    has_product |= MayBeProduct(node);
    has_kink |= is_hidden ||
                IsOneOf(node, {"Abs", "Amax", "Amin", "Clamp", "ClampMax",
                               "ClampMin", "Hardtanh", "LeakyRelu", "Max",
                               "MaxPool2DWithIndices", "Min", "Relu", "Topk"});
  };
  result.gradients = TakeGradientsAside(loss, kTrialScale, first_node, visit);
  // A product rounds otherwise with more rows, which puts a few elements on the
  // other side of a kink.
  result.gradient_precision =
      has_product && has_kink ? 2 * std::sqrt(coarsest) : 2 * coarsest;
  result.reach = at::zeros_like(result.value);
  for (const at::Tensor& output : outputs) {
    const at::Tensor gradient = PlainGradient(result, output);
    if (gradient.defined()) result.reach.add_(NormOf(gradient, 1));
  }
  return result;
}

std::pair<at::Tensor, TrialJudge> TrialResult::Compare(
    const at::Tensor& weights) const {
  const at::Tensor shares = weights.to(both.value.device());
  // A mean over nothing is NaN.
  const at::Tensor values =
      at::stack({parts[0].value, parts[1].value}).where(shares != 0, 0);
  Tensors figures = {parts[0].value, parts[1].value, both.value,
                     (shares * values).sum(),
                     at::maximum(parts[0].reach, parts[1].reach)};
  TrialJudge judge;
  for (const auto& each : both.gradients.by_leaf) {
    const at::Tensor found = PlainGradient(both, each.first);
    const at::Tensor first = PlainGradient(parts[0], each.first);
    const at::Tensor second = PlainGradient(parts[1], each.first);
    // The function may make leaves of its own in each call.
    if (!found.defined() || found.device() != shares.device() ||
        !(first.defined() || second.defined()))
      continue;
    at::Tensor wanted =
        first.defined() ? first * shares[0] : second * shares[1];
    at::Tensor may_cancel = at::zeros_like(both.value);
    // A weight's gradient is a sum over the rows, unless it is a penalty's.
    if (first.defined() && second.defined()) {
      wanted.add_(second * shares[1]);
      may_cancel.add_(first.is_same(second) ? may_cancel + 1
                                            : first.ne(second).any());
    }
    const at::Tensor norm = NormOf(wanted, 2);
    figures.insert(figures.end(),
                   {NormOf(wanted.sub_(found), 2), norm, may_cancel});
    judge.gradient_precisions.push_back(
        std::max(both.gradient_precision, 2 * RoundingOf(found.scalar_type())));
  }
  judge.microbatches = microbatches;
  judge.is_made_up = is_made_up;
  judge.precision = both.precision;
  // Either the gradients vouch for it, or none depend on it.
  judge.forgives_small = both.gradients.is_whole;
  return {at::stack(figures), judge};
}

Fit TrialJudge::FitOfValues(absl::Span<const double> figures) const {
  if (!std::isfinite(figures[kWeighted] + figures[kBoth])) return Fit::kUnknown;
  const double error = std::abs(figures[kWeighted] - figures[kBoth]);
  const double size =
      std::fmax(std::abs(figures[kFirstLoss]), std::abs(figures[kSecondLoss]));
  if (error <= precision * size) return Fit::kWell;
  const double terms = std::fmax(figures[kReach], forgives_small ? 1 : 0);
  return error <= precision * terms / 100 ? Fit::kNearly : Fit::kBad;
}

double TrialJudge::GradientError(absl::Span<const double> figures) const {
  const double noise =
      precision / 100 *
      std::max({std::abs(figures[kFirstLoss]), std::abs(figures[kSecondLoss]),
                figures[kReach]});
  double worst = 0;
  figures.remove_prefix(kLeaves);
  for (const double gradient_precision : gradient_precisions) {
    const absl::Span<const double> leaf = figures.first(kPerLeaf);
    figures.remove_prefix(kPerLeaf);
    if (std::isfinite(leaf[kError]) &&
        leaf[kError] >
            gradient_precision * leaf[kNorm] + leaf[kMayCancel] * noise)
      worst = std::max(worst, leaf[kError] / (leaf[kNorm] + leaf[kError]));
  }
  return worst;
}

Fit TrialJudge::FitOf(absl::Span<const double> figures) const {
  const Fit fit = FitOfValues(figures);
  return fit != Fit::kUnknown && GradientError(figures) > 0 ? Fit::kBad : fit;
}

std::string TrialJudge::Describe(absl::Span<const double> figures) const {
  const auto [first, second] = microbatches;
  const bool is_twice = first == second && !is_made_up;
  const std::string pair =
      is_made_up ? absl::StrFormat("made-up rows and microbatch %d", second)
                 : absl::StrFormat("microbatches %d and %d", first, second);
  if (FitOfValues(figures) != Fit::kBad) {
    return absl::StrFormat(
        "%s a gradient is %.2g%% off",
        is_twice ? "with every row twice" : "for " + pair + " together",
        100 * GradientError(figures));
  }
  if (is_twice) {
    return absl::StrFormat("with every row twice it goes from %g to %g",
                           figures[kFirstLoss], figures[kBoth]);
  }
  return absl::StrFormat("it gives %g and %g for %s, and %g for both",
                         figures[kFirstLoss], figures[kSecondLoss], pair,
                         figures[kBoth]);
}

}  // namespace pipeloom::internal

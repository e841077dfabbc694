#include "examples/train_gpt/reference.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"

namespace gpt {
namespace {

constexpr double kFloat64Tolerance = 1e-10;
constexpr double kFloat32Tolerance = 1e-4;

void Raise(double& largest, double difference) {
  if (std::isnan(difference) || difference > largest) largest = difference;
}

}  // namespace

Reference::Reference(const Flags& flags, c10::Device device)
    : model_(flags.model, {.begin = 0, .end = flags.model.num_layers()},
             device),
      clip_(flags.clip),
      tolerance_(flags.model.float64 ? kFloat64Tolerance : kFloat32Tolerance) {}

at::Tensor Reference::Loss(const pipeloom::Batch& batch, double pipeline_loss) {
  const at::Tensor& targets = batch.targets[0];
  at::Tensor loss =
      SummedLoss(model_.Forward(batch.inputs[0]), targets) / targets.numel();
  Raise(loss_difference_, std::abs(loss.item<double>() - pipeline_loss));
  return loss;
}

void Reference::Train(const pipeloom::Batch& batch, double pipeline_loss) {
  Loss(batch, pipeline_loss).backward();
  if (clip_ == 0) return;
  double squares = 0;
  for (const Parameter& parameter : model_.parameters()) {
    squares += parameter.value.grad().square().sum().item<double>();
  }
  // As torch.nn.utils.clip_grad_norm_ does.
  const double scale = std::min(1.0, clip_ / (std::sqrt(squares) + 1e-6));
  for (const Parameter& parameter : model_.parameters()) {
    parameter.value.grad().mul_(scale);
  }
}

void Reference::Evaluate(const pipeloom::Batch& batch, double pipeline_loss) {
  const c10::NoGradGuard no_grad;
  Loss(batch, pipeline_loss);
}

void Reference::CompareGradients(const Segment& segment) {
  for (const Layer& layer : segment.layers()) {
    const std::vector<Parameter>& own = model_.layers()[layer.index].parameters;
    for (size_t i = 0; i < own.size(); ++i) {
      const at::Tensor& gradient = layer.parameters[i].value.grad();
      Raise(gradient_difference_,
            gradient.defined()
                ? (gradient - own[i].value.grad()).abs().max().item<double>()
                : std::numeric_limits<double>::infinity());
    }
  }
}

bool Reference::passed() const {
  return loss_difference_ <= tolerance_ && gradient_difference_ <= tolerance_;
}

std::string Reference::Summary() const {
  return absl::StrFormat(
      "largest difference %.1e in loss, %.1e in gradients (tolerance %.0e)",
      loss_difference_, gradient_difference_, tolerance_);
}

}  // namespace gpt

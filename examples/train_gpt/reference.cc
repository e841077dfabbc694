#include "examples/train_gpt/reference.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/generate.h"

namespace gpt {
namespace {

constexpr double kFloat64Tolerance = 1e-10;
constexpr double kFloat32Tolerance = 1e-4;

void Raise(double& largest, double difference) {
  if (std::isnan(difference) || difference > largest) largest = difference;
}

}  // namespace

Reference::Reference(const Flags& flags, c10::Device device)
    : vocabulary_(flags.model.vocabulary, flags.model.output_pieces),
      clip_(flags.clip),
      tolerance_(flags.model.float64 ? kFloat64Tolerance : kFloat32Tolerance) {
  ModelFlags whole = flags.model;
  whole.output_pieces = 1;
  const Model model(whole, device);
  for (int index = 0; index < whole.num_layers(); ++index)
    model_->push_back(model.MakeLayer(index));
  for (const auto& each : model_->named_parameters()) {
    if (weights_.empty() || !each.value().is_same(weights_[0]))
      weights_.push_back(each.value());
  }
  optimizer_ = MakeOptimizer(weights_);
}

// A pipeline of one stage reads the files, and does nothing else.
absl::Status Reference::Load(const std::string& folder,
                             const pipeloom::Batch& example,
                             const pipeloom::CheckpointOptions& options) {
  pipeloom::Choice whole = {
      .split = pipeloom::EvenSplit(static_cast<int>(model_->size()), 1)};
  PIPELOOM_ASSIGN_OR_RETURN(whole.schedule,
                            pipeloom::LoadSchedule("gpipe:p=1,m=1"));
  PIPELOOM_ASSIGN_OR_RETURN(
      const auto reader,
      pipeloom::Pipeline::Create(
          model_, example, SummedLoss, nullptr,
          {.choice = whole,
           .executor = {.flight_recorder = {.enabled = false}}}));
  return reader->Load(folder, *optimizer_, options).status();
}

at::Tensor Reference::Loss(const pipeloom::Batch& batch, double pipeline_loss) {
  const at::Tensor& targets = batch.targets[0];
  at::Tensor loss =
      SummedLoss(model_->forward(batch.inputs[0]), targets) / targets.numel();
  Raise(loss_difference_, std::abs(loss.item<double>() - pipeline_loss));
  return loss;
}

void Reference::Train(const pipeloom::Batch& batch, double pipeline_loss) {
  Loss(batch, pipeline_loss).backward();
  if (clip_ == 0) return;
  double squares = 0;
  for (const at::Tensor& weight : weights_) {
    squares += weight.grad().square().sum().item<double>();
  }
  // As torch.nn.utils.clip_grad_norm_ does.
  const double scale = std::min(1.0, clip_ / (std::sqrt(squares) + 1e-6));
  for (const at::Tensor& weight : weights_) {
    weight.grad().mul_(scale);
  }
}

void Reference::Evaluate(const pipeloom::Batch& batch, double pipeline_loss) {
  const c10::NoGradGuard no_grad;
  Loss(batch, pipeline_loss);
}

void Reference::CompareGradients(const pipeloom::Pipeline& pipeline) {
  const int output = static_cast<int>(model_->size()) - 1;
  std::map<std::string, at::Tensor> expected;
  for (const auto& each : model_->named_parameters())
    expected[each.key()] = each.value().grad();
  for (int piece = 0; piece < vocabulary_.pieces(); ++piece) {
    const at::Tensor tokens = expected["0.tokens"];
    expected[vocabulary_.NameOf("0.tokens", piece)] =
        vocabulary_.Rows(tokens, piece);
    if (const at::Tensor rows = expected[absl::StrCat(output, ".output")];
        rows.defined()) {
      expected[vocabulary_.NameOf(absl::StrCat(output + piece, ".output"),
                                  piece)] = vocabulary_.Rows(rows, piece);
    }
  }
  for (const auto& each : pipeline.named_parameters()) {
    const at::Tensor& gradient = each.value().grad();
    Raise(gradient_difference_,
          gradient.defined()
              ? (gradient - expected.at(each.key())).abs().max().item<double>()
              : std::numeric_limits<double>::infinity());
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

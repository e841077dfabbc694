// The same model trained without a pipeline, for --check.

#ifndef PIPELOOM_EXAMPLES_TRAIN_GPT_REFERENCE_H_
#define PIPELOOM_EXAMPLES_TRAIN_GPT_REFERENCE_H_

#include <c10/core/Device.h>

#include <memory>
#include <string>

#include "examples/train_gpt/flags.h"
#include "examples/train_gpt/model.h"
#include "pipeloom/pipeline/pipeline.h"

namespace gpt {

// Uses plain autograd on the whole batch, and keeps the largest differences
// from the pipeline. A difference that is not a number is the largest of all.
class Reference {
 public:
  Reference(const Flags& flags, c10::Device device);

  // Takes the weights and the optimiser's state from the newest checkpoint.
  absl::Status Load(const std::string& folder, const pipeloom::Batch& example,
                    const pipeloom::CheckpointOptions& options);
  torch::optim::AdamW& optimizer() { return *optimizer_; }

  // Computes the loss and the clipped gradients, and compares the loss.
  void Train(const pipeloom::Batch& batch, double pipeline_loss);
  void Evaluate(const pipeloom::Batch& batch, double pipeline_loss);
  // After Train().
  void CompareGradients(const pipeloom::Pipeline& pipeline);

  bool passed() const;
  std::string Summary() const;

 private:
  at::Tensor Loss(const pipeloom::Batch& batch, double pipeline_loss);

  torch::nn::Sequential model_;
  // A tied one counts once.
  pipeloom::Tensors weights_;
  std::unique_ptr<torch::optim::AdamW> optimizer_;
  // How the pipeline has cut the output layer, which is whole here.
  pipeloom::Vocabulary vocabulary_;
  double clip_;
  double tolerance_;
  double loss_difference_ = 0;
  double gradient_difference_ = 0;
};

}  // namespace gpt

#endif  // PIPELOOM_EXAMPLES_TRAIN_GPT_REFERENCE_H_

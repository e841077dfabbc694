// The same model trained without a pipeline, for --check.

#ifndef PIPELOOM_EXAMPLES_TRAIN_GPT_REFERENCE_H_
#define PIPELOOM_EXAMPLES_TRAIN_GPT_REFERENCE_H_

#include <c10/core/Device.h>

#include <string>

#include "examples/train_gpt/flags.h"
#include "examples/train_gpt/model.h"
#include "pipeloom/executor/batch.h"

namespace gpt {

// Uses plain autograd on the whole batch, and keeps the largest differences
// from the pipeline. A difference that is not a number is the largest of all.
class Reference {
 public:
  Reference(const Flags& flags, c10::Device device);

  const Segment& model() const { return model_; }

  // Computes the loss and the clipped gradients, and compares the loss.
  void Train(const pipeloom::Batch& batch, double pipeline_loss);
  void Evaluate(const pipeloom::Batch& batch, double pipeline_loss);
  // After Train(), for each of the pipeline's segments that this rank has.
  void CompareGradients(const Segment& segment);

  bool passed() const;
  std::string Summary() const;

 private:
  at::Tensor Loss(const pipeloom::Batch& batch, double pipeline_loss);

  Segment model_;
  double clip_;
  double tolerance_;
  double loss_difference_ = 0;
  double gradient_difference_ = 0;
};

}  // namespace gpt

#endif  // PIPELOOM_EXAMPLES_TRAIN_GPT_REFERENCE_H_

// A layer's weights, buffers and optimiser state, to and from a file.

#ifndef PIPELOOM_PIPELINE_SRC_LAYER_STATE_H_
#define PIPELOOM_PIPELINE_SRC_LAYER_STATE_H_

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include "pipeline/src/tensor_file.h"

namespace pipeloom::internal {

// Both throw for an optimiser of an unknown kind, and the second for a file
// that does not fit.
TensorFile StoreLayer(const torch::nn::Module& layer,
                      const torch::optim::Optimizer& optimizer);
void RestoreLayer(TensorFile file, const torch::nn::Module& layer,
                  torch::optim::Optimizer& optimizer);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_PIPELINE_SRC_LAYER_STATE_H_

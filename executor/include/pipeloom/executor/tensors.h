#ifndef PIPELOOM_EXECUTOR_TENSORS_H_
#define PIPELOOM_EXECUTOR_TENSORS_H_

#include <ATen/core/Tensor.h>

#include <vector>

namespace pipeloom {

// What crosses a stage boundary. Any entry may be undefined.
using Tensors = std::vector<at::Tensor>;

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_TENSORS_H_

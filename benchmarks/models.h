// The benchmarks' models and data. torch_models.py builds the same ones.

#ifndef PIPELOOM_BENCHMARKS_MODELS_H_
#define PIPELOOM_BENCHMARKS_MODELS_H_

#include <c10/core/Device.h>

#include <cstdint>
#include <string>
#include <vector>

#include "pipeloom/executor/batch.h"
#include "pipeloom/executor/stage.h"
#include "pipeloom/ir/layers.h"

namespace pipeloom::bench {

class Model {
 public:
  // Throws unless `name` is linear, norm, transformer or gpt.
  Model(std::string name, c10::Device device);

  LayerSplit SplitEvenly(int stages) const;
  Stage MakeStage(int index, LayerRange range) const;
  LossFunction loss() const;
  // Repeats one microbatch, which takes no memory if that has a single row.
  Batch MakeBatch(int microbatches) const;

 private:
  std::string name_;
  c10::Device device_;
  // Of one microbatch's input and target.
  std::vector<int64_t> shape_;
};

}  // namespace pipeloom::bench

#endif  // PIPELOOM_BENCHMARKS_MODELS_H_

// A model as layers of torch::nn modules, which are made when they are needed.

#ifndef PIPELOOM_PIPELINE_SRC_MODULE_STACK_H_
#define PIPELOOM_PIPELINE_SRC_MODULE_STACK_H_

#include <torch/nn/modules/container/any.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "pipeloom/executor/stage.h"
#include "pipeloom/ir/layers.h"

namespace pipeloom::internal {

// By the layer's number.
using Layers = std::map<int, torch::nn::AnyModule>;

// Methods throw what the trainer's code throws.
class ModuleStack {
 public:
  // Makes each layer once, to find the ties. `make` must outlive it.
  ModuleStack(std::vector<std::string> names,
              const std::function<torch::nn::AnyModule(int)>& make,
              c10::Device device);

  const std::vector<std::string>& names() const { return names_; }
  // The same for two models whose weights have the same names and sizes.
  const std::string& description() const { return description_; }
  // For each layer, its number in a checkpoint, where an output layer's pieces
  // are one.
  const std::vector<int>& stored_as() const { return stored_as_; }
  // The first name of a tied weight, and otherwise its own.
  std::string NameOf(int layer, const std::string& weight) const;

  // The layer is on the device for as long as the stage lives.
  Stage Lend(int layer) const;
  // Adds the stage's layers to `held`.
  Stage Take(int index, const LayerRange& range, Layers& held) const;

 private:
  torch::nn::AnyModule Make(int layer) const;
  Stage StageOf(int index, const Layers& layers) const;

  const std::vector<std::string> names_;
  const std::function<torch::nn::AnyModule(int)>& make_;
  const c10::Device device_;
  // For each layer: the generators' states before it was first made, and the
  // first names of its tied weights, by their own.
  std::vector<Tensors> states_;
  std::vector<std::map<std::string, std::string>> tied_;
  std::string description_;
  std::vector<int> stored_as_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_PIPELINE_SRC_MODULE_STACK_H_

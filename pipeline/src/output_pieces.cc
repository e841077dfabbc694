#include "pipeloom/pipeline/output_pieces.h"

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace pipeloom {
namespace {

using NamedWeights = std::vector<std::pair<std::string, at::Tensor>>;

template <typename In, typename Out>
struct FunctionModule : torch::nn::Module {
  Out forward(In input) { return function(std::move(input)); }

  std::function<Out(In)> function;
};

template <typename In, typename Out>
torch::nn::AnyModule ModuleOf(const NamedWeights& weights,
                              std::function<Out(In)> function) {
  const auto module = std::make_shared<FunctionModule<In, Out>>();
  module->function = std::move(function);
  for (const auto& [name, weight] : weights) {
    if (weight.defined())
      module->register_parameter(name, weight, weight.requires_grad());
  }
  return torch::nn::AnyModule(module);
}

const at::Tensor& RunningLabels() {
  const StageContext* context = CurrentStageContext();
  TORCH_CHECK(context != nullptr && !context->batch->targets.empty(),
              "an output layer in pieces runs only in a pipeline, on a batch "
              "that has targets");
  return context->batch->targets[0];
}

}  // namespace

OutputPieces::OutputPieces(const at::Tensor& weight, const at::Tensor& bias,
                           int pieces)
    : vocabulary_(weight.size(0), pieces), biases_(pieces) {
  for (int piece = 0; piece < pieces; ++piece) {
    weights_.push_back(vocabulary_.Rows(weight, piece));
    if (bias.defined()) biases_[piece] = vocabulary_.Rows(bias, piece);
  }
}

torch::nn::AnyModule OutputPieces::Embedding(int64_t padding) const {
  NamedWeights named;
  for (int piece = 0; piece < vocabulary_.pieces(); ++piece)
    named.emplace_back(vocabulary_.NameOf("weight", piece), weights_[piece]);
  return ModuleOf<at::Tensor, at::Tensor>(
      named, [vocabulary = vocabulary_, weights = weights_,
              padding](const at::Tensor& tokens) {
        return vocabulary.Embed(tokens, weights, padding);
      });
}

torch::nn::AnyModule OutputPieces::Layer(int piece) const {
  const NamedWeights named = {
      {vocabulary_.NameOf("weight", piece), weights_.at(piece)},
      {vocabulary_.NameOf("bias", piece), biases_.at(piece)}};
  const auto score = [vocabulary = vocabulary_, named, piece](
                         const at::Tensor& hidden, const at::Tensor& earlier) {
    const at::Tensor scores =
        vocabulary.Score(piece, hidden, named[0].second, named[1].second,
                         RunningLabels(), earlier);
    return piece + 1 < vocabulary.pieces() ? Tensors{hidden, scores}
                                           : Tensors{scores};
  };
  if (piece == 0) {
    return ModuleOf<at::Tensor, Tensors>(
        named, [score](const at::Tensor& hidden) { return score(hidden, {}); });
  }
  return ModuleOf<Tensors, Tensors>(named, [score](const Tensors& given) {
    return score(given.at(0), given.at(1));
  });
}

LossFunction OutputPieces::Loss(int64_t reduction, int64_t ignore_index) const {
  return [=, vocabulary = vocabulary_](const Tensors& outputs,
                                       const Tensors& targets) {
    TORCH_CHECK(outputs.size() == 1, "the model must end with the last of the ",
                vocabulary.pieces(), " pieces");
    return vocabulary.CrossEntropy(outputs[0], targets.at(0), reduction,
                                   ignore_index);
  };
}

}  // namespace pipeloom

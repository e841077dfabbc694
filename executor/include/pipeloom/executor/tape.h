// The autograd graph of one microbatch on one stage, and its backward pass,
// whole or in two halves.

#ifndef PIPELOOM_EXECUTOR_TAPE_H_
#define PIPELOOM_EXECUTOR_TAPE_H_

#include <functional>
#include <memory>

#include "pipeloom/executor/tensors.h"

namespace torch::autograd {
struct Node;
}  // namespace torch::autograd

namespace pipeloom {

// Use: Watch() each input, run the forward, SetOutputs(); then Backward(), or
// BackwardInput() and later BackwardWeight(). Methods throw what autograd
// throws. Destroying a tape at any point frees its graph. Another tape's
// backward may add to a watched input's gradient until that is returned, and
// throws afterwards.
class Tape {
 public:
  Tape();
  Tape(Tape&&) noexcept;
  Tape& operator=(Tape&&) noexcept;
  ~Tape();

  // Returns an alias of `input`, cut off from any earlier graph, whose gradient
  // this tape will return. It is no leaf, so a stage may edit it in place.
  // It shares memory and version counter with `input`. One that is undefined or
  // of an integer type gets no gradient.
  at::Tensor Watch(const at::Tensor& input);

  // Remembers where the backward starts, without keeping `outputs` alive. Any
  // of them may be undefined, repeated, a watched input or a weight, or need
  // no gradient.
  void SetOutputs(const Tensors& outputs);

  // Whether a backward has left a gradient for a watched input.
  bool HasInputGradients() const;

  // Visits the nodes behind those that were made since this tape was, until its
  // backward begins.
  void ForEachNode(
      const std::function<void(torch::autograd::Node&)>& visit) const;

  // B. Takes one gradient for each output, undefined where there is none, and
  // adds to the weights' gradients. Returns one gradient for each Watch() call,
  // undefined for an input that got none. These may share memory with
  // `output_gradients`; no weight's gradient does.
  Tensors Backward(Tensors output_gradients);

  // I. The same, but leaves the weights' gradients to BackwardWeight(), and
  // frees what that will not need. Until then, nothing outside the graph may
  // write to the watched inputs, `output_gradients` or the gradients returned.
  //
  // Matrix products and convolutions leave their weights' share of the work for
  // later. Other operations, custom functions among them, do it now and keep
  // the result. One that runs a backward of its own, such as a reentrant
  // checkpoint, adds to its weights' gradients now.
  Tensors BackwardInput(Tensors output_gradients);

  // W. Repeats none of BackwardInput()'s work.
  void BackwardWeight();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_TAPE_H_

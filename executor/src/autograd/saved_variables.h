// Finds the tensors that a node of autograd has saved.

#ifndef PIPELOOM_EXECUTOR_SRC_AUTOGRAD_SAVED_VARIABLES_H_
#define PIPELOOM_EXECUTOR_SRC_AUTOGRAD_SAVED_VARIABLES_H_

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <vector>

#include "absl/functional/function_ref.h"
#include "executor/src/autograd/backward_pass.h"

namespace pipeloom::internal {

// The base of our own nodes that save something.
class SavingNode : public TameNode {
 public:
  void release_variables() override {
    for (torch::autograd::SavedVariable& each : saved) each.reset_data();
  }

  std::vector<torch::autograd::SavedVariable> saved;
};

// The second argument is the node that has saved it.
using SavedVisitor = absl::FunctionRef<void(torch::autograd::SavedVariable&,
                                            torch::autograd::Node&)>;

// Returns false for a node that hides them, as a custom function of C++ does.
bool ForEachSaved(torch::autograd::Node& node, SavedVisitor visit);

// Lets it see into Python's custom functions, and so into compiled regions.
// `find` returns null for any other node.
void FindPythonSavedWith(std::vector<torch::autograd::SavedVariable>* (*find)(
    torch::autograd::Node&));

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_AUTOGRAD_SAVED_VARIABLES_H_

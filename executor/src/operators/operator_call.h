// One call of a libtorch operator, and what it does to the rows of a batch.

#ifndef PIPELOOM_EXECUTOR_SRC_OPERATORS_OPERATOR_CALL_H_
#define PIPELOOM_EXECUTOR_SRC_OPERATORS_OPERATOR_CALL_H_

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <vector>

#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

class OperatorCall : public at::ObserverContext {
 public:
  OperatorCall(c10::OperatorHandle handle,
               c10::ArrayRef<const c10::IValue> arguments);

  const c10::OperatorHandle& handle() const { return handle_; }
  // Without "aten::", and the same in place or not.
  static std::string_view NameOf(const c10::OperatorHandle& handle);
  std::string_view name() const { return name_; }
  // Whether it is one of PyTorch's own.
  bool IsAten() const;
  bool Is(std::initializer_list<std::string_view> names) const;
  // None if it has no such argument.
  c10::IValue operator[](std::string_view argument) const;
  // Those of its arguments that are defined.
  const Tensors& tensors() const { return tensors_; }
  const std::vector<c10::IValue>& arguments() const { return arguments_; }
  // The tensors among its `outputs`, or the list that it edits and does not
  // return.
  Tensors Results(const std::vector<c10::IValue>& outputs) const;
  // The number that its autograd node has, or would have.
  uint64_t node() const { return node_; }

  // Whether its `dim` includes that one of its first operand's, as it does if
  // it names none.
  bool TakesDimension(int64_t dim) const;
  // Whether it is known to reduce, scan or sort along its `dim`.
  bool WorksAlong() const;
  // Whether it is known to carry something along that dimension of its first
  // operand, as from one row to another.
  bool Joins(int64_t dim) const;
  // The same for one that reduces nothing.
  bool PairsRows(const at::Tensor& result) const;
  // Whether it is known not to, or else reduces everything to `result`.
  bool IsPlain(const at::Tensor& result) const;
  // Whether it keeps at most so many of a vector, which has no more than that.
  bool HasIdleCap() const;
  bool IsRandom() const;
  bool IsCollective() const;
  // Whether `result` is its operand, unchanged.
  bool Passes(const at::Tensor& result) const;
  // The host's numbers that it computes with. Sizes and dimensions are none.
  std::vector<double> Numbers() const;
  // Whether it has one that defaults are not made of.
  bool TakesNumber() const;

 private:
  const c10::OperatorHandle handle_;
  const std::vector<c10::IValue> arguments_;
  const std::string_view name_;
  const Tensors tensors_;
  const uint64_t node_;
};

// Whether it is a Python number, or a C++ one, in the form of a tensor.
bool IsNumber(const at::Tensor& tensor);
double ValueOf(const at::Tensor& number);
// As people write them: of four digits at most, and not 0.
bool IsShortNumber(double number);
// The value of a number of the host's, in either form.
std::optional<double> NumberOf(const c10::IValue& value);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_OPERATORS_OPERATOR_CALL_H_

#include "pipeloom/executor/batch.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {
namespace {

class Splitter {
 public:
  explicit Splitter(int count) : count_(count) {}

  // Calls `put(microbatch, piece)` for each piece of `tensor`.
  template <typename Put>
  absl::Status Split(const at::Tensor& tensor, const std::string& name, Put put,
                     bool may_broadcast = false) {
    if (!tensor.defined() || tensor.dim() == 0 ||
        (may_broadcast && tensor.size(0) == 1)) {
      for (int index = 0; index < count_; ++index) put(index, tensor);
      return absl::OkStatus();
    }
    PIPELOOM_RETURN_IF_ERROR(CheckRows(tensor.size(0), name));
    int index = 0;
    for (const at::Tensor& piece : tensor.tensor_split(count_)) {
      // Views share a version counter, so a stage that edited one microbatch in
      // place would seem to autograd to have spoilt the others.
      put(index++, piece.requires_grad() || piece.is_inference()
                       ? piece
                       : piece.variable_data());
    }
    return absl::OkStatus();
  }

 private:
  absl::Status CheckRows(int64_t rows, const std::string& name) {
    if (rows < count_) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "the batch's %s has %d rows, too few for %d microbatches; use a "
          "larger batch or a schedule with fewer microbatches",
          name, rows, count_));
    }
    if (first_name_.empty()) {
      first_name_ = name;
      rows_ = rows;
    } else if (rows != rows_) {
      return absl::InvalidArgumentError(
          absl::StrFormat("the batch's %s has %d rows, but its %s has %d; pass "
                          "such data already split, to StepMicrobatches",
                          name, rows, first_name_, rows_));
    }
    return absl::OkStatus();
  }

  const int count_;
  int64_t rows_ = 0;
  std::string first_name_;
};

}  // namespace

absl::StatusOr<std::vector<Batch>> SplitBatch(const Batch& batch, int count) {
  if (count < 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot split a batch into ", count, " microbatches"));
  }
  return Catching([&]() -> absl::StatusOr<std::vector<Batch>> {
    std::vector<Batch> parts(count);
    Splitter splitter(count);
    for (Tensors Batch::* list : {&Batch::inputs, &Batch::targets}) {
      for (int position = 0; position < (batch.*list).size(); ++position) {
        PIPELOOM_RETURN_IF_ERROR(splitter.Split(
            (batch.*list)[position],
            absl::StrCat(list == &Batch::inputs ? "input " : "target ",
                         position),
            [&](int index, const at::Tensor& piece) {
              (parts[index].*list).push_back(piece);
            }));
      }
    }
    for (const auto& entry : batch.side) {
      PIPELOOM_RETURN_IF_ERROR(splitter.Split(
          entry.second, absl::StrCat("side input \"", entry.first, "\""),
          [&](int index, const at::Tensor& piece) {
            parts[index].side.emplace(entry.first, piece);
          },
          /*may_broadcast=*/true));
    }
    return parts;
  });
}

}  // namespace pipeloom

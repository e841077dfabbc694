// Weights that are some rows of a larger one, by the names that
// Vocabulary::NameOf() gives them.

#ifndef PIPELOOM_PIPELINE_SRC_ROWS_H_
#define PIPELOOM_PIPELINE_SRC_ROWS_H_

#include <torch/nn/module.h>

#include <cstdint>
#include <optional>
#include <string>

#include "pipeline/src/tensor_file.h"

namespace pipeloom::internal {

struct RowsOfWhole {
  // The name without the rows.
  std::string whole;
  int64_t begin = 0;
  int64_t end = 0;
  int64_t total = 0;
};
std::optional<RowsOfWhole> ParseRows(const std::string& name);

// Whether the layer has only later rows of what the layer before it began.
bool ContinuesRows(const torch::nn::Module& layer);

// Adds all of `part` to `joined`, with any rows in their whole tensors.
void JoinRows(const TensorFile& part, TensorFile& joined);
// The reverse: adds the entries for the rows that `layer` has.
void CutRows(const torch::nn::Module& layer, TensorFile& file);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_PIPELINE_SRC_ROWS_H_

// Named tensors in the safetensors format, with a checksum.

#ifndef PIPELOOM_PIPELINE_SRC_TENSOR_FILE_H_
#define PIPELOOM_PIPELINE_SRC_TENSOR_FILE_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace pipeloom::internal {

struct TensorFile {
  std::map<std::string, std::string> metadata;
  std::map<std::string, at::Tensor> tensors;
};

// Throws for a type that the format lacks.
std::string Serialize(const TensorFile& file);

// Returns DataLoss for bytes that are damaged or that Serialize() did not
// write. The tensors are on the CPU.
absl::StatusOr<TensorFile> ParseTensorFile(std::string_view bytes);

// Reads no more of the file than its header. Empty if Serialize() did not write
// it.
std::map<std::string, std::string> ReadMetadata(const std::string& path);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_PIPELINE_SRC_TENSOR_FILE_H_

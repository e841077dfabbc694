// Named tensors in the safetensors format, with a checksum.

#ifndef PIPELOOM_EXAMPLES_TRAIN_GPT_TENSOR_FILE_H_
#define PIPELOOM_EXAMPLES_TRAIN_GPT_TENSOR_FILE_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace gpt {

struct TensorFile {
  std::map<std::string, std::string> metadata;
  // Of float32 or float64.
  std::map<std::string, at::Tensor> tensors;
};

std::string Serialize(const TensorFile& file);

// Returns DataLoss for bytes that are damaged or that Serialize() did not
// write. The tensors are on the CPU.
absl::StatusOr<TensorFile> ParseTensorFile(std::string_view bytes);

// Reads no more of the file than its header. Empty if Serialize() did not write
// it.
std::map<std::string, std::string> ReadMetadata(const std::string& path);

// 64-bit FNV-1a, in hexadecimal.
std::string Checksum(std::string_view bytes);

}  // namespace gpt

#endif  // PIPELOOM_EXAMPLES_TRAIN_GPT_TENSOR_FILE_H_

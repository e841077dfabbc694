// A file is the length of a JSON header, the header, and the tensors' bytes.

#include "pipeline/src/tensor_file.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "pipeloom/executor/catch.h"
#include "pipeloom/pipeline/checksum.h"

namespace pipeloom::internal {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr char kMetadata[] = "__metadata__";
using TypeName = std::pair<c10::ScalarType, std::string_view>;
constexpr TypeName kTypeNames[] = {
    {at::kDouble, "F64"},    {at::kFloat, "F32"},       {at::kHalf, "F16"},
    {at::kBFloat16, "BF16"}, {at::kLong, "I64"},        {at::kInt, "I32"},
    {at::kShort, "I16"},     {at::kChar, "I8"},         {at::kByte, "U8"},
    {at::kBool, "BOOL"},     {at::kComplexFloat, "C64"}};

absl::StatusOr<TensorFile> Parse(std::string_view bytes) {
  uint64_t length = 0;
  TORCH_CHECK(bytes.size() >= sizeof(length), "it is cut short");
  std::memcpy(&length, bytes.data(), sizeof(length));
  bytes.remove_prefix(sizeof(length));
  TORCH_CHECK(length <= bytes.size(), "its header is cut short");
  nlohmann::json header = nlohmann::json::parse(bytes.substr(0, length));
  bytes.remove_prefix(length);

  TensorFile file;
  header.at(kMetadata).get_to(file.metadata);
  header.erase(kMetadata);
  TORCH_CHECK(file.metadata["checksum"] == Checksum(bytes),
              "its checksum does not match");
  for (const auto& [name, entry] : header.items()) {
    const auto dtype = entry.at("dtype").get<std::string>();
    const TypeName* type =
        std::ranges::find(kTypeNames, dtype, &TypeName::second);
    TORCH_CHECK(type != std::end(kTypeNames), name, " has the type ", dtype);
    const auto begin = entry.at("data_offsets").at(0).get<uint64_t>();
    const auto end = entry.at("data_offsets").at(1).get<uint64_t>();
    TORCH_CHECK(begin <= end && end <= bytes.size(), name, " is out of bounds");
    const at::Tensor raw =
        at::empty({static_cast<int64_t>(end - begin)}, at::kByte);
    bytes.copy(static_cast<char*>(raw.data_ptr()), end - begin, begin);
    file.tensors[name] =
        raw.view(type->first)
            .view(entry.at("shape").get<std::vector<int64_t>>());
  }
  return file;
}

}  // namespace

std::string Serialize(const TensorFile& file) {
  nlohmann::json header = {{kMetadata, file.metadata}};
  std::string data;
  for (const auto& [name, tensor] : file.tensors) {
    const at::Tensor dense = tensor.detach().cpu().contiguous();
    const TypeName* type =
        std::ranges::find(kTypeNames, dense.scalar_type(), &TypeName::first);
    TORCH_CHECK(type != std::end(kTypeNames), "a checkpoint cannot hold ", name,
                ", which is of the type ", dense.scalar_type());
    header[name] = {
        {"dtype", type->second},
        {"shape", dense.sizes().vec()},
        {"data_offsets", {data.size(), data.size() + dense.nbytes()}}};
    data.append(static_cast<const char*>(dense.const_data_ptr()),
                dense.nbytes());
  }
  header[kMetadata]["checksum"] = Checksum(data);
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  text.insert(0, reinterpret_cast<const char*>(&length), sizeof(length));
  return text + data;
}

absl::StatusOr<TensorFile> ParseTensorFile(std::string_view bytes) {
  absl::StatusOr<TensorFile> file = Catching([&] { return Parse(bytes); });
  if (!file.ok()) return absl::DataLossError(file.status().message());
  return file;
}

std::map<std::string, std::string> ReadMetadata(const std::string& path) {
  constexpr uint64_t kLongestHeader = 1 << 20;
  std::ifstream file(path, std::ios::binary);
  uint64_t length = 0;
  file.read(reinterpret_cast<char*>(&length), sizeof(length));
  std::string header(std::min(length, kLongestHeader), ' ');
  file.read(header.data(), std::ssize(header));
  std::map<std::string, std::string> metadata;
  Catching([&] {
    nlohmann::json::parse(header).at(kMetadata).get_to(metadata);
    return absl::OkStatus();
  }).IgnoreError();
  return metadata;
}

}  // namespace pipeloom::internal

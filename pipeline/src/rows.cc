#include "pipeline/src/rows.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <map>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace pipeloom::internal {

std::optional<RowsOfWhole> ParseRows(const std::string& name) {
  const std::vector<std::string> parts =
      absl::StrSplit(name, absl::ByAnyChar("[:/]"));
  RowsOfWhole rows;
  if (parts.size() != 5 || !absl::SimpleAtoi(parts[1], &rows.begin) ||
      !absl::SimpleAtoi(parts[2], &rows.end) ||
      !absl::SimpleAtoi(parts[3], &rows.total))
    return std::nullopt;
  rows.whole = parts[0] + parts[4];
  return rows;
}

bool ContinuesRows(const torch::nn::Module& layer) {
  const std::vector<std::string> names = layer.named_parameters().keys();
  return !names.empty() &&
         std::ranges::all_of(names, [](const std::string& name) {
           const std::optional<RowsOfWhole> rows = ParseRows(name);
           return rows && rows->begin > 0;
         });
}

void JoinRows(const TensorFile& part, TensorFile& joined) {
  joined.metadata.insert(part.metadata.begin(), part.metadata.end());
  for (const auto& [name, tensor] : part.tensors) {
    const std::optional<RowsOfWhole> rows = ParseRows(name);
    at::Tensor& whole = joined.tensors[rows ? rows->whole : name];
    if (!rows || tensor.dim() == 0) {
      whole = tensor;
      continue;
    }
    std::vector<int64_t> sizes = tensor.sizes().vec();
    sizes[0] = rows->total;
    if (!whole.defined()) whole = at::zeros(sizes, tensor.scalar_type());
    whole.slice(0, rows->begin, rows->end).copy_(tensor.detach());
  }
}

void CutRows(const torch::nn::Module& layer, TensorFile& file) {
  std::map<std::string, at::Tensor> cut;
  for (const std::string& name : layer.named_parameters().keys()) {
    const std::optional<RowsOfWhole> rows = ParseRows(name);
    if (!rows) continue;
    for (const auto& [stored, tensor] : file.tensors) {
      if (stored != rows->whole && !stored.starts_with(rows->whole + "."))
        continue;
      cut[name + stored.substr(rows->whole.size())] =
          tensor.dim() > 0 && tensor.size(0) == rows->total
              ? tensor.slice(0, rows->begin, rows->end).clone()
              : tensor;
    }
  }
  file.tensors.merge(cut);
}

}  // namespace pipeloom::internal

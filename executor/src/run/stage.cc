#include "pipeloom/executor/stage.h"

#include <stdexcept>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace pipeloom {

const at::Tensor& StageContext::side(std::string_view name) const {
  std::string known;
  if (batch != nullptr) {
    if (const auto found = batch->side.find(name); found != batch->side.end())
      return found->second;
    for (const auto& entry : batch->side)
      absl::StrAppend(&known, " \"", entry.first, "\"");
  }
  throw std::invalid_argument(absl::StrCat(
      "the batch given to this rank has no side input \"", std::string(name),
      "\"; it has", known.empty() ? " none" : known));
}

namespace internal {

const at::Tensor& Only(const Tensors& tensors, const char* what) {
  if (tensors.size() == 1) return tensors[0];
  throw std::invalid_argument(absl::StrCat(
      "the function takes one ", what, " but was given ", tensors.size(),
      tensors.empty() ? "; is it missing from this rank's batch?"
                      : "; let it take Tensors"));
}

}  // namespace internal
}  // namespace pipeloom

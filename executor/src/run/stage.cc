#include "pipeloom/executor/stage.h"

#include <stdexcept>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "executor/src/loss/extras.h"
#include "executor/src/loss/weigher.h"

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

void StageContext::AddLoss(const at::Tensor& loss,
                           AddedReduction reduction) const {
  if (extras != nullptr) extras->AddLoss(loss, reduction, training);
}

void StageContext::Report(std::string_view name, const at::Tensor& value,
                          MetricReduction reduction) const {
  if (extras != nullptr) extras->Report(name, value, reduction);
}

LossWeight::operator double() const {
  return weigher_ != nullptr ? weigher_->Read(microbatch_) : value_;
}

std::optional<double> LossWeight::Peek() const {
  return weigher_ != nullptr ? weigher_->Peek(microbatch_) : value_;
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

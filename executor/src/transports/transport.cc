#include "pipeloom/executor/transport.h"

#include <numeric>
#include <vector>

#include "absl/strings/str_cat.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {

absl::Status Transport::AllReduceTogether(
    absl::Span<const at::Tensor> tensors) {
  std::vector<int> everyone(size());
  std::iota(everyone.begin(), everyone.end(), 0);
  for (const at::Tensor& tensor : tensors)
    PIPELOOM_RETURN_IF_ERROR(AllReduce(tensor, everyone).status());
  return absl::OkStatus();
}

absl::Status Transport::Lacks(const char* what) const {
  return absl::UnimplementedError(
      absl::StrCat("the ", name(), " transport has no ", what));
}

}  // namespace pipeloom

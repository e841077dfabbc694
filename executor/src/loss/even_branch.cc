#include "executor/src/loss/even_branch.h"

#include <ATen/ATen.h>
#include <c10/util/hash.h>

#include <set>
#include <utility>

#include "executor/src/loss/even_statistic.h"

namespace pipeloom::internal {

void EvenBranch::Add(Branch branch, int microbatch) {
  running_.losses.push_back({branch, microbatch});
}

void EvenBranch::EndCall(const Weigher& weigher) {
  if (running_.losses.empty()) return;
  for (Loss& loss : running_.losses) {
    for (int index = 0; index < kCounted; ++index)
      loss.counts[index] =
          weigher.count(static_cast<Basis>(index), loss.microbatch);
    // No mean has shown that the mask is the loss's.
    if (weigher.is_guess()) loss.counts[static_cast<int>(Basis::kMask)] = 1;
  }
  if (weigher.on_device()) running_.device_counts = weigher.device_counts();
  if (calls_.size() == kMostStepsKept) calls_.clear();
  calls_.push_back(std::exchange(running_, {}));
}

std::optional<uint64_t> EvenBranch::Digest() const {
  if (calls_.empty()) return std::nullopt;
  uint64_t digest = 0;
  for (const InCall& call : calls_) {
    std::set<uint64_t> paths;
    for (const Loss& loss : call.losses) paths.insert(loss.branch.path);
    for (const uint64_t path : paths) digest = c10::get_hash(digest, path);
  }
  return digest;
}

std::vector<std::vector<Branch>> EvenBranch::Weighed(Basis basis) const {
  std::vector<std::vector<Branch>> all;
  for (const InCall& call : calls_) {
    std::vector<Branch>& branches = all.emplace_back();
    const at::Tensor counts =
        call.device_counts.defined() ? call.device_counts.cpu() : at::Tensor();
    for (const Loss& loss : call.losses) {
      const double count = basis >= Basis::kSum ? 1
                           : counts.defined()
                               ? counts[loss.microbatch].item<double>()
                               : loss.counts[static_cast<int>(basis)];
      if (count > 0) branches.push_back(loss.branch);
    }
  }
  return all;
}

}  // namespace pipeloom::internal

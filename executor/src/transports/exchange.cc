#include "pipeloom/executor/transports/exchange.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {
namespace {

absl::Status CheckTensor(const Transport& transport, const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided ||
      !tensor.is_contiguous()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the ", transport.name(), " transport takes only contiguous tensors"));
  }
  if (tensor.device().type() != transport.device().type() ||
      (!tensor.is_cpu() && tensor.device() != transport.device())) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the %s transport is on %s, but was given a tensor on %s",
        transport.name(), transport.device().str(), tensor.device().str()));
  }
  return absl::OkStatus();
}

class PendingSum : public Pending {
 public:
  PendingSum(std::unique_ptr<Pending> exchange, std::vector<at::Tensor> parts,
             int own)
      : exchange_(std::move(exchange)), parts_(std::move(parts)), own_(own) {}

  absl::Status Wait() override {
    if (exchange_ == nullptr) return absl::OkStatus();
    PIPELOOM_RETURN_IF_ERROR(exchange_->Wait());
    return Catching([&] {
      SumInOrder(std::exchange(parts_, {}), own_);
      return absl::OkStatus();
    });
  }

 private:
  std::unique_ptr<Pending> exchange_;
  std::vector<at::Tensor> parts_;
  int own_;
};

}  // namespace

absl::Status CheckTransfers(const Transport& transport,
                            absl::Span<const Transfer> group) {
  for (const Transfer& transfer : group) {
    if (transfer.peer < 0 || transfer.peer >= transport.size() ||
        transfer.peer == transport.rank()) {
      return absl::InvalidArgumentError(
          absl::StrFormat("rank %d of %d has no peer %d", transport.rank(),
                          transport.size(), transfer.peer));
    }
    PIPELOOM_RETURN_IF_ERROR(CheckTensor(transport, transfer.tensor));
  }
  return absl::OkStatus();
}

absl::Status CheckAllReduce(const Transport& transport,
                            const at::Tensor& tensor,
                            absl::Span<const int> ranks) {
  if (std::ranges::adjacent_find(ranks, std::greater_equal()) != ranks.end() ||
      !std::ranges::binary_search(ranks, transport.rank()) ||
      ranks.front() < 0 || ranks.back() >= transport.size()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "rank %d of %d cannot all-reduce over ranks [%s]: they must be "
        "ascending, of its group, and include it",
        transport.rank(), transport.size(), absl::StrJoin(ranks, ", ")));
  }
  return CheckTensor(transport, tensor);
}

bool IsSummable(const Transport& transport, const at::Tensor& tensor) {
  return CheckTensor(transport, tensor).ok() && tensor.numel() > 0;
}

absl::Status UnorderedCommunicators(const absl::Status& remedy) {
  return absl::FailedPreconditionError(absl::StrCat(
      "NCCL may hang when two communicators run at once on one device; ",
      remedy.message()));
}

void SumInOrder(absl::Span<const at::Tensor> parts, int own) {
  const c10::NoGradGuard no_grad;
  // The first addition commutes, so either of its operands can take the sum.
  const int total = own == 1 ? 1 : 0;
  for (int i = 0; i < std::ssize(parts); ++i) {
    if (i != total) parts[total].add_(parts[i]);
  }
  if (own != total) parts[own].copy_(parts[total]);
}

absl::StatusOr<std::unique_ptr<Pending>> AllReduceByExchange(
    Transport& transport, const at::Tensor& tensor,
    absl::Span<const int> ranks) {
  PIPELOOM_RETURN_IF_ERROR(CheckAllReduce(transport, tensor, ranks));
  return Catching([&]() -> absl::StatusOr<std::unique_ptr<Pending>> {
    const c10::OptionalStreamGuard guard(transport.stream());
    std::vector<at::Tensor> parts;
    std::vector<Transfer> group;
    int own = 0;
    for (int peer : ranks) {
      if (peer == transport.rank()) {
        own = static_cast<int>(parts.size());
        parts.push_back(tensor);
      } else if (tensor.numel() > 0) {
        parts.push_back(at::empty(tensor.sizes(), tensor.options()));
        group.push_back({Transfer::Direction::kRecv, peer, parts.back()});
        group.push_back({Transfer::Direction::kSend, peer, tensor});
      }
    }
    std::unique_ptr<Pending> exchange;
    if (!group.empty()) {
      PIPELOOM_ASSIGN_OR_RETURN(exchange, transport.Post(group));
    }
    if (transport.stream().has_value()) {
      SumInOrder(parts, own);
      return std::unique_ptr<Pending>();
    }
    return std::make_unique<PendingSum>(std::move(exchange), std::move(parts),
                                        own);
  });
}

absl::Status PeerAbortError(int rank, const absl::Status& reason) {
  return absl::AbortedError(
      absl::StrCat("rank ", rank, " failed: ", reason.message()));
}

}  // namespace pipeloom

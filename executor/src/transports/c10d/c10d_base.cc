#include "executor/src/transports/c10d/c10d_base.h"

#include <ATen/ATen.h>

#include "absl/strings/str_cat.h"
#include "pipeloom/executor/transports/exchange.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// Drops the source location that starts Gloo's errors, and the general advice
// that ends them.
std::string Trimmed(const absl::Status& error) {
  std::string text(error.message());
  const size_t location_end = text.find("] ");
  if (text.starts_with('[') && location_end != std::string::npos) {
    text.erase(0, location_end + 2);
  }
  return text.substr(0, text.find(". This is typically caused"));
}

}  // namespace

absl::Status C10dBase::Error() {
  if (!failed_.load(std::memory_order_acquire)) return absl::OkStatus();
  const std::lock_guard lock(error_mutex_);
  return error_;
}

absl::Status C10dBase::Note(const absl::Status& error, bool is_notice) {
  const std::lock_guard lock(error_mutex_);
  if (error_.ok()) {
    error_ = error;
    error_is_notice_ = is_notice;
    failed_.store(true, std::memory_order_release);
  }
  return error_;
}

absl::Status C10dBase::Health() {
  if (notices_ != nullptr) {
    if (const std::optional<std::string> notice = notices_->Peek()) {
      return Note(absl::AbortedError(*notice), /*is_notice=*/true);
    }
  }
  return Error();
}

absl::Status C10dBase::Fail(int peer, const absl::Status& error) {
  const std::lock_guard lock(abort_mutex_);
  PIPELOOM_RETURN_IF_ERROR(Error());
  if (notices_ != nullptr) {
    if (const std::optional<std::string> notice = notices_->Fetch(peer)) {
      return Note(absl::AbortedError(*notice), /*is_notice=*/true);
    }
  }
  return Note(absl::UnavailableError(absl::StrCat(
                  "lost the ", name(), " connection to ",
                  peer < 0 ? "the group" : absl::StrCat("rank ", peer), ": ",
                  Trimmed(error))),
              /*is_notice=*/false);
}

void C10dBase::Abort(const absl::Status& reason) {
  const std::lock_guard lock(abort_mutex_);
  if (std::exchange(aborted_, true)) return;
  const absl::Status error =
      Note(reason.ok() ? absl::CancelledError("aborted") : reason,
           /*is_notice=*/false);
  if (notices_ != nullptr) {
    // A peer's notice is passed on as it is, so that it still names that peer.
    notices_->Publish(std::string(
        (error_is_notice_ ? error : PeerAbortError(rank(), error)).message()));
  }
  Stop();
}

c10::intrusive_ptr<c10d::Work> C10dBase::Issue(const Transfer& transfer,
                                               int tag, bool as_bytes) {
  const at::Tensor& tensor = transfer.tensor;
  std::vector<at::Tensor> list = {
      as_bytes
          ? tensor.detach().as_strided({tensor.numel()}, {1}).view(at::kByte)
          : tensor};
  return transfer.direction == Transfer::Direction::kSend
             ? backend_->send(list, transfer.peer, tag)
             : backend_->recv(list, transfer.peer, tag);
}

bool C10dBase::IsNativelySummed(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  return tensor.numel() > 0 &&
         (type == at::kFloat || type == at::kDouble || type == at::kHalf ||
          type == at::kBFloat16 || type == at::kInt || type == at::kLong);
}

}  // namespace pipeloom::internal

#include "executor/src/agreement/minutes.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "flight/cause.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {

absl::Status Minutes::Keep(const Call& call,
                           const std::function<absl::Status()>& meet) {
  if (recorder_ == nullptr) return meet();
  ++meeting_.subject;
  HookEvent event = {.kind = HookKind::kCollective,
                     .step = call.step,
                     .training = call.training,
                     .collective = &meeting_};
  recorder_->Enter(event);
  recorder_->Leave(event);
  event.kind = HookKind::kWait;
  recorder_->Enter(event);
  PIPELOOM_RETURN_IF_ERROR(meet());
  recorder_->Leave(event);
  return absl::OkStatus();
}

void Dissent::Check(const char* what, const Votes& votes, const Wording& word) {
  if (!status_.ok() || !votes.differ()) return;
  std::pair first(votes.low_rank, votes.low);
  std::pair second(votes.high_rank, votes.high);
  if (second < first) std::swap(first, second);
  status_ = flight::WithCause(
      absl::FailedPreconditionError(absl::StrFormat(
          "the %1$ss disagree on %2$s: %1$s %3$d has %4$s, and %1$s %5$d has "
          "%6$s",
          member_, what, first.first, word(first.second), second.first,
          word(second.second))),
      flight::kRanksDisagree);
}

std::string Dissent::Number(double value) {
  return absl::StrFormat("%.15g", value);
}

std::string Dissent::OnOrOff(double value) { return value != 0 ? "on" : "off"; }

std::string Dissent::NumberOrNone(double value) {
  return value != 0 ? Number(value) : "none";
}

}  // namespace pipeloom::internal

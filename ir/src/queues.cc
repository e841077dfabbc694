#include "pipeloom/ir/queues.h"

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "support/text.h"

namespace pipeloom {

std::string ToString(Queues queues) {
  switch (queues) {
    case Queues::kRank:
      return "rank";
    case Queues::kPair:
      return "pair";
    case Queues::kDirection:
      return "direction";
    case Queues::kNone:
      return "none";
  }
  return "?";
}

absl::StatusOr<Queues> ParseQueues(std::string_view name) {
  for (Queues queues : kAllQueues) {
    if (ToString(queues) == name) return queues;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("unknown queue model ", Quoted(name),
                   "; choose rank, pair, direction or none"));
}

}  // namespace pipeloom

#include "flight/cause.h"

#include "absl/strings/cord.h"

namespace pipeloom::flight {

constexpr char kCausePayload[] = "pipeloom/cause";

uint8_t CausesOf(const absl::Status& error) {
  const auto payload = error.GetPayload(kCausePayload);
  return payload && !payload->empty() ? (*payload)[0] : 0;
}

absl::Status WithCause(absl::Status error, uint8_t causes) {
  const char all = static_cast<char>(causes | CausesOf(error));
  if (all != 0)
    error.SetPayload(kCausePayload, absl::Cord(absl::string_view(&all, 1)));
  return error;
}

}  // namespace pipeloom::flight

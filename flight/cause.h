// What the watchdog and diagnosis need to know of an error, as a payload of its
// Status. WithPlace() keeps it, and a flight record stores it.

#ifndef PIPELOOM_FLIGHT_CAUSE_H_
#define PIPELOOM_FLIGHT_CAUSE_H_

#include <cstdint>

#include "absl/status/status.h"

namespace pipeloom::flight {

// An error has any set of these. The numbers are stored.
enum Cause : uint8_t {
  // It is a hook's, and not the transport's, whatever its code.
  kHookFailed = 1,
  // The handshake found ranks that differ.
  kRanksDisagree = 2,
  // A message is not of the size that its receiver expects.
  kWrongSize = 4,
  // Its text starts with the rank that noticed it,
  kNamesRank = 8,
  // and goes on with the action.
  kNamesAction = 16,
};

uint8_t CausesOf(const absl::Status& error);
// `error`, with `causes` beside those that it has.
absl::Status WithCause(absl::Status error, uint8_t causes);

}  // namespace pipeloom::flight

#endif  // PIPELOOM_FLIGHT_CAUSE_H_

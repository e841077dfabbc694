// The JSON inside a flight record.

#ifndef PIPELOOM_FLIGHT_JSON_H_
#define PIPELOOM_FLIGHT_JSON_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "flight/flight_record.h"

namespace pipeloom::flight {

std::string SerializeIdentity(const FlightIdentity& identity,
                              const std::vector<std::string>& dtypes);

// Returns InvalidArgument unless `json` is an identity whose ranks agree.
absl::Status ParseIdentity(std::string_view json, FlightIdentity& identity,
                           std::vector<std::string>& dtypes);

}  // namespace pipeloom::flight

#endif  // PIPELOOM_FLIGHT_JSON_H_

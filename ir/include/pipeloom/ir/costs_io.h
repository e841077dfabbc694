// The costs file: a JSON object with the fields of Costs as its keys.

#ifndef PIPELOOM_IR_COSTS_IO_H_
#define PIPELOOM_IR_COSTS_IO_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "pipeloom/ir/costs.h"

namespace pipeloom {

// A key that is left out keeps its default, but "memory_weight", or else
// "memory_input", frees all that is left. Returns InvalidArgument for an
// unknown or repeated key, a value that CheckCosts() would refuse for any
// schedule, memory that is freed twice, and a newer "version".
absl::StatusOr<Costs> ParseCosts(std::string_view bytes);

// The same, from a file or "-". Errors name the file.
absl::StatusOr<Costs> ReadCosts(std::string_view path);

// JSON that ParseCosts() reads back exactly.
std::string SerializeCosts(const Costs& costs);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_COSTS_IO_H_

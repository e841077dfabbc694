// Plans to and from files, in the versioned protobuf form.

#ifndef PIPELOOM_IR_PLAN_IO_H_
#define PIPELOOM_IR_PLAN_IO_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/plan.h"

namespace pipeloom {

enum class PlanFormat { kJson, kProto };

// Whether `bytes` say that they hold a Plan, of whatever version.
bool IsStoredPlan(std::string_view bytes);

// Reads either format, telling them apart by content. The plan is parsed, not
// checked: CheckPlan() does that.
absl::StatusOr<Plan> ParsePlan(std::string_view bytes);

// The same, from a file or "-". Errors name the file.
absl::StatusOr<Plan> ReadPlan(std::string_view path);

absl::StatusOr<std::string> SerializePlan(const Plan& plan, PlanFormat format);
// The same in pieces, so that the whole is never in memory.
absl::Status StreamPlan(const Plan& plan, PlanFormat format,
                        const ByteSink& sink);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_PLAN_IO_H_

// Finds where diagnostics point. Not a public interface.

#ifndef PIPELOOM_IR_SRC_VALIDATE_LOCATE_H_
#define PIPELOOM_IR_SRC_VALIDATE_LOCATE_H_

#include <vector>

#include "ir/src/formats/schedule_file.h"
#include "pipeloom/ir/diagnostic.h"
#include "pipeloom/ir/validate.h"

namespace pipeloom::validation {

// `file` is where `schedule` came from, or null. Reads its text at most once,
// however many places there are.
std::vector<LocatedDiagnostic> Locate(std::vector<Diagnostic> diagnostics,
                                      const Schedule& schedule,
                                      const ScheduleFile* file);

}  // namespace pipeloom::validation

#endif  // PIPELOOM_IR_SRC_VALIDATE_LOCATE_H_

// What validation asks beyond the verifier. Not a public interface.

#ifndef PIPELOOM_IR_SRC_VALIDATE_POLICIES_H_
#define PIPELOOM_IR_SRC_VALIDATE_POLICIES_H_

#include <vector>

#include "ir/src/formats/schedule_file.h"
#include "pipeloom/ir/diagnostic.h"
#include "pipeloom/ir/validate.h"

namespace pipeloom::validation {

// These take any schedule, valid or not.
void CheckExpectations(const Schedule& schedule, const ExpectedSize& expect,
                       DiagnosticList& errors);
// Checks nothing if the schedule's compute is at fault, or the costs are.
void CheckBudgets(const Schedule& schedule, const ValidateOptions& options,
                  DiagnosticList& errors);

// What PyTorch's _load_csv() would reject or misread in the way that `file` is
// written, and what its runtime would in the schedule itself.
void CheckPyTorchFile(const ScheduleFile& file, DiagnosticList& errors);
void CheckPyTorchSchedule(const Schedule& schedule, DiagnosticList& errors);

}  // namespace pipeloom::validation

#endif  // PIPELOOM_IR_SRC_VALIDATE_POLICIES_H_

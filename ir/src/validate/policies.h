// What validation asks beyond the verifier. Not a public interface.

#ifndef PIPELOOM_IR_SRC_VALIDATE_POLICIES_H_
#define PIPELOOM_IR_SRC_VALIDATE_POLICIES_H_

#include <cmath>
#include <vector>

#include "ir/src/formats/schedule_file.h"
#include "pipeloom/ir/diagnostic.h"
#include "pipeloom/ir/validate.h"

namespace pipeloom::validation {

// These take any schedule, valid or not.
void CheckExpectations(const Schedule& schedule, const ExpectedSize& expect,
                       DiagnosticList& errors);
// These take the figures of a schedule whose compute can run.
void CheckBudgets(const Schedule& schedule, const Figures& figures,
                  const ValidateOptions& options, DiagnosticList& errors);
// `figures` is null for a schedule at fault.
Comparison CheckBaseline(const Schedule& schedule, const Figures* figures,
                         const ValidateOptions& options, DiagnosticList& errors,
                         std::vector<Diagnostic>& remarks);

// Rounding in a sum of costs must not fail a schedule that is on its budget.
inline bool Exceeds(double value, double budget) {
  return value > budget + 1e-9 * std::abs(budget);
}

// What PyTorch's _load_csv() would reject or misread in the way that `file` is
// written, and what its runtime would in the schedule itself.
void CheckPyTorchFile(const ScheduleFile& file, DiagnosticList& errors);
void CheckPyTorchSchedule(const Schedule& schedule, DiagnosticList& errors);
// The part of that which a move of compute can break.
void CheckLossOrder(const Schedule& schedule, DiagnosticList& errors);

}  // namespace pipeloom::validation

#endif  // PIPELOOM_IR_SRC_VALIDATE_POLICIES_H_

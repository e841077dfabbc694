// The rules here follow torch/distributed/pipelining/schedules.py of 2.14.

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "ir/src/validate/policies.h"

namespace pipeloom::validation {
namespace {

constexpr char kRewrite[] =
    "`pipeloom print FILE -o clean.csv` writes it as PyTorch reads it";

void Refuse(DiagnosticList& errors, std::string message, std::string remedy,
            ActionRef at = {}, std::vector<Note> notes = {}) {
  errors.Add([&] {
    return Diagnostic{.code = DiagnosticCode::kRuntime,
                      .message = std::move(message),
                      .at = at,
                      .notes = std::move(notes),
                      .remedy = std::move(remedy)};
  });
}

// PyTorch appends each loss to a list as it is computed, and then looks it up
// by its microbatch.
void CheckLossOrder(const Schedule& schedule, DiagnosticList& errors) {
  const int stage = schedule.num_stages() - 1;
  const int rank = stage < 0 ? kNone : schedule.placement[stage];
  if (rank < 0 || rank >= schedule.num_ranks()) return;
  const std::vector<Action>& row = schedule.rows[rank];
  int previous = kNone;
  for (int index = 0; index < row.size(); ++index) {
    const Action& action = row[index];
    if (action.stage != stage || (action.kind != ActionKind::kForward &&
                                  action.kind != ActionKind::kOverlap)) {
      continue;
    }
    if (previous != kNone && action.microbatch < row[previous].microbatch) {
      const std::string early = ToString(row[previous]);
      return Refuse(
          errors,
          absl::StrFormat("%s comes after %s; PyTorch pairs losses with "
                          "microbatches by position, so it would train on the "
                          "wrong losses",
                          ToString(action), early),
          "run the last stage's forwards in the order of their microbatches",
          {rank, index}, {{early + " is here", {rank, previous}}});
    }
    previous = index;
  }
}

void CheckSharding(const Schedule& schedule, DiagnosticList& errors,
                   std::vector<Diagnostic>& warnings) {
  const bool messages = HasMessages(schedule);
  std::vector<bool> reduced(schedule.placement.size());
  bool any = false;
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    for (int index = 0; index < schedule.rows[rank].size(); ++index) {
      const Action& action = schedule.rows[rank][index];
      if (!IsSharding(action.kind)) continue;
      any = true;
      if (!messages && schedule.num_ranks() > 1) {
        return Refuse(
            errors,
            "PyTorch takes " + ToString(action) +
                " only in a file that also holds its messages",
            "add them with `pipeloom print FILE --comms`, or remove the "
            "sharding actions",
            {rank, index});
      }
      if (action.kind == ActionKind::kReduceGrad && action.stage >= 0 &&
          action.stage < reduced.size()) {
        reduced[action.stage] = true;
      }
    }
  }
  // PyTorch adds the sharding actions itself only to a file of pure compute.
  if (!messages && !any) return;
  for (int stage = 0; stage < reduced.size(); ++stage) {
    if (reduced[stage]) continue;
    warnings.push_back(
        {.code = DiagnosticCode::kRuntime,
         .severity = Severity::kWarning,
         .message = absl::StrFormat(
             "stage %d has no REDUCE_GRAD, so PyTorch would neither divide its "
             "gradients by the number of microbatches nor reduce them under "
             "FSDP",
             stage),
         .at = {schedule.placement[stage], kNone},
         .remedy = "give each stage a REDUCE_GRAD after its last W or B, or "
                   "hand PyTorch the compute alone"});
    return;
  }
}

}  // namespace

void CheckPyTorchFile(const ScheduleFile& file, DiagnosticList& errors) {
  if (file.format != ScheduleFormat::kCsv)
    Refuse(errors, "PyTorch reads schedules only as CSV", kRewrite);
  for (const Liberty& liberty : file.liberties) {
    errors.Add([&] {
      return Diagnostic{
          .code = DiagnosticCode::kRuntime,
          .message = "PyTorch would reject or misread " + liberty.what,
          .span = liberty.span,
          .remedy = kRewrite};
    });
  }
}

void CheckPyTorchSchedule(const Schedule& schedule, DiagnosticList& errors,
                          std::vector<Diagnostic>& warnings) {
  if (!schedule.skips.empty()) {
    Refuse(errors, "PyTorch's schedule files cannot hold skip connections",
           "pass such tensors along the chain, through each stage between");
  }
  if (!HasBackward(schedule)) {
    return Refuse(errors, "PyTorch rejects a schedule without backwards",
                  "load a training schedule there, and call its eval()");
  }
  CheckLossOrder(schedule, errors);
  CheckSharding(schedule, errors, warnings);
}

}  // namespace pipeloom::validation

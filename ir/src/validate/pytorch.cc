// The rules here follow torch/distributed/pipelining/schedules.py of 2.14.

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "ir/src/validate/policies.h"

namespace pipeloom::validation {
namespace {

constexpr char kRewrite[] =
    "`pipeloom print FILE -o clean.csv` writes it as PyTorch reads it";

constexpr char kComplete[] =
    "`pipeloom print FILE --runtime pytorch -o torch.csv` writes all that "
    "PyTorch needs";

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

// What one stage's row has done so far.
struct StageState {
  int unshard = kNone;
  int reduce = kNone;
  bool is_unsharded = false;
  bool has_computed = false;
};

// PyTorch adds the sharding actions itself only to a file of pure compute.
void CheckSharding(const Schedule& schedule, int rank, bool messages,
                   DiagnosticList& errors) {
  const auto refuse = [&](const std::string& message, int index) {
    Refuse(errors, message, kComplete, {rank, index});
  };
  const std::vector<Action>& row = schedule.rows[rank];
  std::map<int, StageState> stages;
  for (int index = 0; index < row.size(); ++index) {
    const Action& action = row[index];
    ForEachPart(action, [&](const Action& part) {
      stages[part.stage].has_computed |= IsCompute(part.kind);
    });
    if (!IsSharding(action.kind)) continue;
    const std::string name = ToString(action);
    if (!messages && schedule.num_ranks() > 1)
      return refuse("PyTorch takes " + name +
                        " only in a file that also holds its messages",
                    index);
    StageState& stage = stages[action.stage];
    if (action.kind == ActionKind::kUnshard) {
      stage = {index, stage.reduce, /*is_unsharded=*/true};
    } else if (action.kind == ActionKind::kReshard) {
      if (std::exchange(stage.is_unsharded, false) && !stage.has_computed)
        refuse("under FSDP2 PyTorch rejects " + name +
                   ", since the stage has not computed since its UNSHARD",
               index);
    } else {
      stage.reduce = index;
    }
  }
  for (const auto& [number, stage] : stages) {
    if (stage.reduce == kNone) {
      refuse(absl::StrFormat("stage %d has no REDUCE_GRAD, so PyTorch would "
                             "neither divide its gradients by the number of "
                             "microbatches nor reduce them under FSDP2",
                             number),
             kNone);
    } else if (stage.unshard == kNone) {
      refuse(absl::StrFormat("stage %d has no UNSHARD, and under FSDP2 PyTorch "
                             "rejects compute on a sharded stage",
                             number),
             stage.reduce);
    } else if (stage.is_unsharded) {
      refuse(absl::StrFormat("stage %d has no closing RESHARD, so under FSDP2 "
                             "PyTorch rejects the next step's UNSHARD",
                             number),
             stage.unshard);
    }
  }
}

}  // namespace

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

void CheckPyTorchSchedule(const Schedule& schedule, DiagnosticList& errors) {
  if (!schedule.skips.empty()) {
    Refuse(errors, "PyTorch's schedule files cannot hold skip connections",
           "pass such tensors along the chain, through each stage between");
  }
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    const std::vector<Action>& row = schedule.rows[rank];
    const auto copy = std::ranges::find_if(row, IsCopy, &Action::kind);
    if (copy == row.end()) continue;
    return Refuse(
        errors,
        "PyTorch's runtime cannot offload, and would reject " + ToString(*copy),
        "run it on pipeloom's executor, or tune it without --offload",
        {rank, static_cast<int>(copy - row.begin())});
  }
  if (!HasBackward(schedule)) {
    return Refuse(errors, "PyTorch rejects a schedule without backwards",
                  "load a training schedule there, and call its eval()");
  }
  CheckLossOrder(schedule, errors);
  const auto is_compute = [](const std::vector<Action>& row) {
    return std::ranges::all_of(row, IsCompute, &Action::kind);
  };
  if (IsAllCompute(schedule)) return;
  const bool messages = HasMessages(schedule);
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    if (!messages && is_compute(schedule.rows[rank])) continue;
    CheckSharding(schedule, rank, messages, errors);
  }
}

}  // namespace pipeloom::validation

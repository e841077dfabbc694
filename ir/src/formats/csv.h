// PyTorch's CSV. Not a public interface: use schedule_io.h.

#ifndef PIPELOOM_IR_SRC_FORMATS_CSV_H_
#define PIPELOOM_IR_SRC_FORMATS_CSV_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ir/src/formats/schedule_file.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom::formats {

// Fills in `file` from its `text`.
void ReadCsv(ScheduleFile& file);

// The actions must be writable.
absl::StatusOr<std::string> WriteCsv(const Schedule& schedule);

// The text of `file`, with `schedule`'s actions in place of each rank's.
std::string ReplaceRows(const ScheduleFile& file, const Schedule& schedule);

// CSV states neither the placement nor the number of microbatches, so this
// sets them from the rows. A stage found in several rows goes to the one with
// most of its actions, and a stage found in none to kNone.
void InferSizes(const std::vector<std::vector<Action>>& rows, Schedule& sizes);

}  // namespace pipeloom::formats

#endif  // PIPELOOM_IR_SRC_FORMATS_CSV_H_

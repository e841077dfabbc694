// A schedule together with the text that it was read from, so that a fault can
// be shown in its place. Most callers want schedule_io.h.

#ifndef PIPELOOM_IR_SRC_FORMATS_SCHEDULE_FILE_H_
#define PIPELOOM_IR_SRC_FORMATS_SCHEDULE_FILE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "pipeloom/ir/diagnostic.h"
#include "pipeloom/ir/schedule.h"
#include "pipeloom/ir/schedule_io.h"

namespace pipeloom {

// Something in a CSV file that pipeloom reads and PyTorch does not.
struct Liberty {
  // Such as "a comment".
  std::string what;
  // Its first occurrence.
  TextSpan span;
};

struct ScheduleFile {
  // Of use only if there are no `errors`.
  Schedule schedule;
  DiagnosticList errors;
  std::vector<Diagnostic> warnings;  // And notes, to show if it is invalid.
  std::vector<Liberty> liberties;
  // It holds comments, titles or labels; it has a column for each rank.
  bool has_remarks = false;
  bool is_table = false;

  ScheduleFormat format = ScheduleFormat::kCsv;
  // In UTF-8. Empty for the binary format.
  std::string text;
  struct Cell {
    uint32_t offset = 0;
    uint32_t length = 0;
  };
  // Where each action of `schedule.rows` is in `text`.
  std::vector<std::vector<Cell>> cells;

  // For a whole rank, its last action. Nothing if `text` has no such place.
  std::optional<TextSpan> SpanOf(ActionRef at) const;
};

// Reads any format. Reports every broken cell, up to `max_errors`.
ScheduleFile ParseScheduleFile(std::string bytes,
                               int max_errors = kDefaultMaxDiagnostics);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_SRC_FORMATS_SCHEDULE_FILE_H_

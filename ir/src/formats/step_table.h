// A schedule as PyTorch logs it, with a column for each rank:
//
//            Rank 0 Rank 1
//   Step 00: 0F0
//   Step 01: 0F1    1F0

#ifndef PIPELOOM_IR_SRC_FORMATS_STEP_TABLE_H_
#define PIPELOOM_IR_SRC_FORMATS_STEP_TABLE_H_

#include <optional>
#include <string_view>
#include <vector>

namespace pipeloom::formats {

// All its parts point into the text.
struct StepTable {
  std::string_view header;
  // The cells of each rank.
  std::vector<std::vector<std::string_view>> columns;
  // The first cell that stands under no rank, or step that is out of turn.
  std::string_view stray;
};

// Other lines of the log, and what it puts before each line, are passed over.
std::optional<StepTable> FindStepTable(std::string_view text);

}  // namespace pipeloom::formats

#endif  // PIPELOOM_IR_SRC_FORMATS_STEP_TABLE_H_

// Where the rows lie in what a stage is given.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_ROW_MARKS_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_ROW_MARKS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "executor/src/rows/row_watch.h"
#include "executor/src/run/call.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {

// As much of a note as travels to the next stage, in one of RowMarks.
int MarkOf(const RowNote& note);
RowNote NoteOf(int mark, const at::Tensor& tensor);
// That says that an earlier stage may yet give its microbatches different
// lengths. See RowReadHistory.
int AwaitingVariety(int mark);
bool AwaitsVariety(int mark);

// Its number of rows, or 0 if no rank has split the batch.
int64_t RowsIn(const Call& call, int microbatch);
// Whether its target has been split in proportion, with several entries for
// each row.
bool HasLongerTarget(const Call& call, int microbatch);
// Such a split is right only if the last stage's `outputs` have their rows one
// after the other too.
absl::Status CheckTargetOrder(const Call& call, int microbatch,
                              const Tensors& outputs, const RowMarks& marks);
// Whether two microbatches' tensors are parts of one that was split. Any other
// is the same in every microbatch, and so has no rows.
bool AreParts(const at::Tensor& tensor, const at::Tensor& other);
// Those of its tensors that are such.
Tensors SplitParts(const Call& call, int microbatch);

// Begins a forward of that microbatch. `marks` came with its `inputs`.
void ShowRows(RowWatch& watch, const Call& call, int microbatch,
              const Tensors& inputs, const RowMarks& marks);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_ROW_MARKS_H_

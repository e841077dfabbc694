#include "ir/src/formats/csv.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "ir/src/formats/action_text.h"

namespace pipeloom::formats {
namespace {

absl::Status Refuse(const std::string& what) {
  return absl::InvalidArgumentError("CSV cannot hold " + what +
                                    "; use the JSON or the binary form");
}

// Whether a reader would take the B's of `schedule` for older PyTorch's.
bool ReadsAsOlderDialect(const Schedule& schedule) {
  std::vector<std::pair<int, int>> backwards, weights;
  bool inputs = false;
  for (const std::vector<Action>& row : schedule.rows) {
    for (const Action& action : row) {
      ForEachPart(action, [&](const Action& part) {
        inputs |= part.kind == ActionKind::kBackwardInput;
        if (part.kind == ActionKind::kBackward)
          backwards.emplace_back(part.stage, part.microbatch);
        if (part.kind == ActionKind::kBackwardWeight)
          weights.emplace_back(part.stage, part.microbatch);
      });
      if (inputs) return false;
    }
  }
  std::ranges::sort(weights);
  return std::ranges::any_of(backwards, [&](const std::pair<int, int>& work) {
    return std::ranges::binary_search(weights, work);
  });
}

}  // namespace

void InferSizes(const std::vector<std::vector<Action>>& rows, Schedule& sizes) {
  struct Tally {
    int rank = kNone;  // the row being counted
    int count = 0;
    int most = 0;
  };
  std::vector<Tally> tallies;
  sizes.placement.clear();
  sizes.num_microbatches = 0;
  for (int rank = 0; rank < rows.size(); ++rank) {
    for (const Action& action : rows[rank]) {
      ForEachPart(action, [&](const Action& part) {
        sizes.num_microbatches =
            std::max(sizes.num_microbatches, part.microbatch + 1);
        if (part.stage >= tallies.size()) {
          tallies.resize(part.stage + 1);
          sizes.placement.resize(part.stage + 1, kNone);
        }
        Tally& tally = tallies[part.stage];
        if (tally.rank != rank) tally = {rank, 0, tally.most};
        // A stray pair of copies must not outvote a stage's passes.
        if (!IsCopy(part.kind) || tally.most == 0) ++tally.count;
        if (tally.count <= tally.most) return;
        tally.most = tally.count;
        sizes.placement[part.stage] = rank;
      });
    }
  }
}

std::string ReplaceRows(const ScheduleFile& file, const Schedule& schedule) {
  const std::string& old = file.text;
  std::string text;
  size_t done = 0;
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    const std::vector<ScheduleFile::Cell>& cells = file.cells[rank];
    const size_t begin = cells.front().offset;
    const size_t end = cells.back().offset + cells.back().length;
    const size_t second = begin + cells.front().length;
    const size_t separator = old.find_first_of(",;\t|", second);
    text.append(old, done, begin - done);
    // Of the quotes, only one before the first action stays.
    const size_t line = old.find_last_of("\r\n", begin) + 1;
    const bool opens =
        std::ranges::count(old.substr(line, begin - line), '"') % 2 == 1;
    const size_t after = old.find_first_not_of(' ', end);
    const bool closes = after != std::string::npos && old[after] == '"';
    const std::vector<Action>& row = schedule.rows[rank];
    for (size_t index = 0; index < row.size(); ++index) {
      if (index > 0) text += separator < end ? old[separator] : ',';
      text += ToString(row[index]);
      if (index == 0 && opens) text += '"';
    }
    done = closes ? after + 1 : end;
  }
  return text.append(old, done);
}

absl::StatusOr<std::string> WriteCsv(const Schedule& schedule) {
  if (!schedule.skips.empty()) return Refuse("skip connections");
  if (schedule.rows.empty()) return Refuse("a schedule without ranks");
  std::string text;
  for (const std::vector<Action>& row : schedule.rows) {
    if (row.empty()) return Refuse("a rank without actions");
    for (const Action& action : row) {
      if (IsMessage(action.kind) && !FacesNeighbour(action))
        return Refuse(ToString(action) + ", which is on a skip connection");
      text += ToString(action);
      text += ',';
    }
    text.back() = '\n';
  }
  Schedule implied;
  InferSizes(schedule.rows, implied);
  if (implied.placement != schedule.placement ||
      implied.num_microbatches != schedule.num_microbatches) {
    return Refuse(
        "a placement or a number of microbatches that the rows do not bear "
        "out");
  }
  if (ReadsAsOlderDialect(schedule))
    return Refuse("a B and a W of one stage and microbatch");
  return text;
}

}  // namespace pipeloom::formats

#include "pipeloom/schedules/row_builder.h"

#include <utility>

namespace pipeloom {

std::vector<int> PlaceStages(Placement placement, const ScheduleSize& size) {
  std::vector<int> ranks;
  for (int chunk = 0; chunk < size.stages_per_rank; ++chunk) {
    const bool back = placement == Placement::kV && chunk % 2 == 1;
    for (int i = 0; i < size.ranks; ++i) {
      ranks.push_back(back ? size.ranks - 1 - i : i);
    }
  }
  return ranks;
}

RowBuilder::RowBuilder(std::vector<int> stages, int microbatches)
    : stages_(std::move(stages)),
      microbatches_(microbatches),
      forwards_(stages_.size()),
      backwards_(stages_.size()) {
  row_.reserve(3 * stages_.size() * microbatches);
}

void RowBuilder::Forward(int chunk) {
  Append(Next(ActionKind::kForward, chunk));
}

void RowBuilder::Backward(int chunk) {
  Append(Next(ActionKind::kBackward, chunk));
}

void RowBuilder::Input(int chunk) {
  const Action input = Next(ActionKind::kBackwardInput, chunk);
  Append(input);
  deferred_.push_back(Action::W(input.stage, input.microbatch));
}

void RowBuilder::Weight() {
  if (deferred_.empty()) return;
  Append(deferred_.front());
  deferred_.pop_front();
}

void RowBuilder::InputThenWeight(int chunk) {
  const Action input = Next(ActionKind::kBackwardInput, chunk);
  Append(input);
  Append(Action::W(input.stage, input.microbatch));
}

void RowBuilder::Overlap(int forward_chunk, int backward_chunk) {
  const Action forward = Next(ActionKind::kForward, forward_chunk);
  const Action backward = Next(ActionKind::kBackward, backward_chunk);
  if (forward.microbatch < microbatches_ &&
      backward.microbatch < microbatches_) {
    row_.push_back(Action::Overlap(forward, backward));
  } else {
    Append(forward);
    Append(backward);
  }
}

std::vector<Action> RowBuilder::Finish() && {
  while (!deferred_.empty()) Weight();
  return std::move(row_);
}

Action RowBuilder::Next(ActionKind kind, int chunk) {
  int& count = (kind == ActionKind::kForward ? forwards_ : backwards_)[chunk];
  return Action::Compute(kind, stages_[chunk], count++);
}

void RowBuilder::Append(const Action& action) {
  if (action.microbatch < microbatches_) row_.push_back(action);
}

Schedule BuildSchedule(
    const ScheduleSize& size, Placement placement,
    const std::function<void(int rank, RowBuilder& row)>& write_row) {
  Schedule schedule = {.num_microbatches = size.microbatches,
                       .placement = PlaceStages(placement, size)};
  for (int rank = 0; rank < size.ranks; ++rank) {
    RowBuilder row(StagesOfRank(schedule.placement, rank), size.microbatches);
    write_row(rank, row);
    schedule.rows.push_back(std::move(row).Finish());
  }
  return schedule;
}

}  // namespace pipeloom

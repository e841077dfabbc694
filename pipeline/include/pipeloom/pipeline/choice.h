// How a model runs on a pipeline: its split, its schedule, and why.

#ifndef PIPELOOM_PIPELINE_CHOICE_H_
#define PIPELOOM_PIPELINE_CHOICE_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/layers.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

struct Choice {
  Schedule schedule;
  // A stage may be empty if there are no `layers`.
  LayerSplit split;
  // What was measured, if anything.
  std::optional<LayerCosts> layers;
  // Those of the layers, or none.
  std::vector<std::string> names;
  // A sentence or two.
  std::string reason;
};

// Those of its stages, or the default ones if nothing was measured.
absl::StatusOr<Costs> CostsOf(const Choice& choice);

// The stages, the predicted step and each rank's memory, for people.
std::string Describe(const Choice& choice);

// JSON, with the version of its format. Errors from reading name the file.
absl::StatusOr<std::string> SerializeChoice(const Choice& choice);
absl::StatusOr<Choice> ParseChoice(std::string_view bytes);
absl::StatusOr<Choice> ReadChoice(std::string_view path);
absl::Status WriteChoice(std::string_view path, const Choice& choice);

}  // namespace pipeloom

#endif  // PIPELOOM_PIPELINE_CHOICE_H_

// The two files of --profile.

#ifndef PIPELOOM_EXAMPLES_TRAIN_GPT_PROFILE_H_
#define PIPELOOM_EXAMPLES_TRAIN_GPT_PROFILE_H_

#include <c10/core/Device.h>

#include <string>

#include "absl/status/status.h"
#include "examples/train_gpt/job.h"
#include "pipeloom/ir/costs.h"

namespace gpt {

// Empty beside a stream.
std::string PerLayerPath(const std::string& profile);

// Writes the `measured` costs of the stages, for `pipeloom simulate`, and
// beside them those of each layer, for `pipeloom tune --layers`.
//
// A stage's time does not tell how its layers share it. So this times one layer
// of each kind alone, and scales the times until they add up to the stages'.
absl::Status WriteProfile(const Job& job, const pipeloom::Costs& measured,
                          c10::Device device);

}  // namespace gpt

#endif  // PIPELOOM_EXAMPLES_TRAIN_GPT_PROFILE_H_

// Measures a model on its ranks, and has them agree on how to run it. Both
// languages' Pipeline stand on this.

#ifndef PIPELOOM_PIPELINE_CHOOSE_H_
#define PIPELOOM_PIPELINE_CHOOSE_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/executor/profile_layers.h"
#include "pipeloom/pipeline/choice.h"
#include "pipeloom/pipeline/company.h"

namespace pipeloom {

struct LayerChain {
  // One for each layer.
  std::vector<std::string> names;
  // These three are as for ProfileLayers(). A weight that several layers use is
  // in the `tied` of each.
  std::function<Stage(int)> make;
  Batch microbatch;
  LossFunction loss;
  // What every rank holds beside its layers, such as the batch.
  double other_bytes = 0;
  // Empty, or for each layer whether the replicas shard it.
  std::vector<bool> sharded;
};

struct ChoiceOptions {
  // May be left out beside a schedule or a choice.
  int microbatches = 0;
  // Each rank's limit, such as "70GB". Empty means none.
  std::string memory;
  double seconds = 10;
  // What is given is not searched for.
  std::optional<Schedule> schedule;
  std::optional<LayerSplit> split;
  // In place of those. It is measured again only if there is a limit.
  std::optional<Choice> choice;
  LayerProfileOptions profile;
  // Called on the leading rank.
  std::function<void(const std::string&)> on_progress;
  // Also consider moving activations to the host, up to that many bytes.
  bool offload = false;
  std::optional<int64_t> max_host_memory;
};

// The number of microbatches that `options` ask for.
absl::StatusOr<int> MicrobatchesOf(const ChoiceOptions& options);

// Every rank gets the same choice, or an error that leaves the transports fit
// for use. Returns ResourceExhausted, with the least memory that would do, if
// nothing fits.
absl::StatusOr<Choice> Choose(const LayerChain& model,
                              const ChoiceOptions& options, Company& company);

}  // namespace pipeloom

#endif  // PIPELOOM_PIPELINE_CHOOSE_H_

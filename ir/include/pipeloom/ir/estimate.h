// The costs of a transformer's layers, from its Hugging Face config and a
// device alone. docs/planning.md gives the method, and how close it comes.

#ifndef PIPELOOM_IR_ESTIMATE_H_
#define PIPELOOM_IR_ESTIMATE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/layers.h"

namespace pipeloom {

// An accelerator and its links. The rates are those that real work reaches, and
// not the data sheet's.
struct DeviceSpeeds {
  std::string name;
  // For 16-bit matrix products, and for fused attention's forward.
  double matmul_tflops = 0;
  double attention_tflops = 0;
  double memory_gb_per_s = 0;
  double devices_per_node = 0;
  // From one device to another, in a node and between nodes.
  double node_gb_per_s = 0;
  double node_latency_ms = 0;
  double network_gb_per_s = 0;
  double network_latency_ms = 0;
  // See Costs::message_overhead.
  double message_overhead_ms = 0;
  // To or from pinned memory, while all of a node's devices copy.
  double host_gb_per_s = 0;

  friend bool operator==(const DeviceSpeeds&, const DeviceSpeeds&) = default;
};

// "a100", "h100", "h200", or the path of a device file: a JSON object with the
// fields above, and "format": "pipeloom.device". All of them are needed.
absl::StatusOr<DeviceSpeeds> LoadDevice(std::string_view name_or_path);
absl::StatusOr<DeviceSpeeds> ParseDevice(std::string_view bytes);
std::string SerializeDevice(const DeviceSpeeds& device);

struct EstimateOptions {
  // A microbatch's.
  int sequence = 0;
  int rows = 1;
  // Whether attention keeps its matrix.
  bool eager_attention = false;
  // Whether layers save what Hugging Face's code does, and not Megatron's.
  bool transformers_kernels = false;
  int tensor_parallel = 1;
  // The replicas that share a rank's weights and optimiser state.
  int shards = 1;
  // For a weight, its gradient and the optimiser's state.
  double bytes_per_weight = 18;
  // Of the pipeline. By default as many as a node has room for.
  std::optional<int> ranks_per_node;
  // See Costs::overlap.
  double overlap = 0;
  // The layers into which the output layer is cut, by vocabulary.
  int output_pieces = 1;
};

struct Estimate {
  // With units: the embedding, each block, any multi-token heads, and the
  // output layer or its pieces with the loss.
  LayerCosts layers;
  // Of the whole model. A tied weight counts once.
  int64_t num_weights = 0;
  // What it has read and assumed, a sentence each.
  std::vector<std::string> assumptions;
};

// `config` is the content of a config.json. Returns InvalidArgument, naming the
// key or the option, for an unknown model type or a value that makes no sense.
absl::StatusOr<Estimate> EstimateLayers(std::string_view config,
                                        const DeviceSpeeds& device,
                                        const EstimateOptions& options);

// The config.json that `path` is, or that it holds as a folder.
std::string ConfigPath(std::string_view path);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_ESTIMATE_H_

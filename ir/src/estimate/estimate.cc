#include "pipeloom/ir/estimate.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "ir/src/estimate/ledger.h"
#include "ir/src/estimate/model_shape.h"
#include "pipeloom/ir/status_macros.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom {
namespace estimate {
namespace {

// For each weight, the optimiser's step reads and writes its gradient, its
// master copy and its state about twice: to clip, to update and to clear.
constexpr double kOptimizerPasses = 2.5;
constexpr double kMostPieces = 1024;

absl::Status CheckEstimateOptions(const ModelShape& shape,
                                  const EstimateOptions& options) {
  constexpr int kMost = 1 << 24;
  for (const auto& [name, count] :
       {std::pair("the sequence", options.sequence),
        {"the number of rows", options.rows},
        {"the tensor parallelism", options.tensor_parallel},
        {"the number of shards", options.shards},
        {"the number of output pieces", options.output_pieces},
        {"the number of ranks per node", options.ranks_per_node.value_or(1)}}) {
    if (count >= 1 && count <= kMost) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s is %d, and must be from 1 to %d", name, count, kMost));
  }
  if (!(options.bytes_per_weight > 0 && options.bytes_per_weight <= 1024)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the bytes per weight are %g, and must be above 0 and at most 1024",
        options.bytes_per_weight));
  }
  if (!(options.overlap >= 0 && options.overlap <= 1)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the overlap is %g, and must be a share from 0 to 1", options.overlap));
  }
  if (options.output_pieces > std::min(shape.vocabulary, kMostPieces)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the output layer cannot be cut into %d pieces, but at most into %g",
        options.output_pieces, std::min(shape.vocabulary, kMostPieces)));
  }
  if (options.output_pieces > 1 &&
      (shape.caps_logits ||
       (shape.multi_token_heads > 0 && !options.transformers_kernels))) {
    return absl::InvalidArgumentError(
        "an output layer whose logits are capped, or which multi-token heads "
        "share, cannot be cut into pieces");
  }
  if (std::fmod(shape.key_heads, options.tensor_parallel) != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a tensor parallelism of %d does not divide the %g "
                        "heads of keys and values",
                        options.tensor_parallel, shape.key_heads));
  }
  return absl::OkStatus();
}

// One device's bytes for each of its weights.
struct WeightBytes {
  explicit WeightBytes(const EstimateOptions& options) {
    const double all = options.bytes_per_weight;
    const double own = std::min(all, 2.0);
    gradient = std::min(all - own, 4.0);
    weight = own / options.shards;
    optimizer = (all - own - gradient) / options.shards;
  }

  double weight, gradient, optimizer;
};

class Accountant {
 public:
  Accountant(const ModelShape& shape, const DeviceSpeeds& device,
             const EstimateOptions& options)
      : shape_(shape),
        device_(device),
        options_(options),
        bytes_(options),
        tokens_(static_cast<double>(options.sequence) * options.rows /
                options.tensor_parallel) {}

  void Add(char kind, const Ledger& ledger) {
    const double devices = options_.tensor_parallel;
    const double weights = ledger.weights / devices;
    const double hidden = tokens_ * 2 * shape_.hidden;
    const double saved = tokens_ * ledger.saved;
    const double left = tokens_ * ledger.left_for_weight;
    // A sharded layer's weights are gathered, and those of the next.
    const double gathered = options_.shards > 1 ? 2 * 2 * weights : 0;
    // Megatron adds a product's gradient where it belongs, and autograd makes a
    // tensor of it first.
    const double gradient = kind == 'E' || options_.transformers_kernels
                                ? 2 * ledger.largest_weight / devices
                                : 0;
    const double passing = tokens_ * ledger.passing_backward;
    const auto put = [&](PerStage Costs::* field, double value) {
      (result_.layers.costs.*field).Append(value);
    };
    const auto bytes = [&](PerStage Costs::* field, double value) {
      put(field, std::round(value));
    };
    put(&Costs::forward, Time(ledger.forward));
    put(&Costs::backward_input, Time(ledger.input));
    put(&Costs::backward_weight, Time(ledger.weight));
    put(&Costs::optimizer_step,
        Rounded(kOptimizerPasses * weights * options_.bytes_per_weight /
                options_.shards / (1e6 * device_.memory_gb_per_s)));
    put(&Costs::memory_forward, std::round(saved));
    put(&Costs::memory_input, std::round(left) - std::round(saved));
    put(&Costs::memory_weight, -std::round(left));
    bytes(&Costs::transient_forward,
          tokens_ * ledger.passing_forward + gathered);
    bytes(&Costs::transient_input,
          std::max(hidden, passing - std::max(0.0, left - saved)) + gathered);
    bytes(&Costs::transient_weight, gradient + gathered);
    bytes(&Costs::transient_backward,
          std::max(passing,
                   gradient + hidden - tokens_ * ledger.saved_by_loss / 2) +
              gathered);
    bytes(&Costs::weights, weights * bytes_.weight);
    bytes(&Costs::gradients, weights * bytes_.gradient);
    bytes(&Costs::optimizer_state, weights * bytes_.optimizer);
    bytes(&Costs::tied_copy,
          ledger.tied_weights / devices *
              (bytes_.weight + bytes_.gradient + bytes_.optimizer));
    const bool is_last = kind == 'L' && ++pieces_ == options_.output_pieces;
    bytes(&Costs::boundary, is_last ? 0 : hidden + tokens_ * ledger.carried);
    put(&Costs::offload, Rounded(saved / (1e6 * device_.host_gb_per_s)));
    result_.layers.memory_shared.Append(std::floor(tokens_ * ledger.shared));
    result_.layers.memory_checkpoint.Append(
        std::round(kind == 'E' ? 0 : hidden));
    result_.layers.kinds += kind;
    result_.layers.memory_loss = std::floor(tokens_ * ledger.saved_by_loss);
    const auto count = static_cast<int64_t>(
        std::min(1e14, ledger.weights - ledger.tied_weights));
    result_.num_weights += count;
    if (kind == 'm') multi_token_weights_ += count;
  }

  Estimate Finish() && {
    LayerCosts& layers = result_.layers;
    layers.num_layers = static_cast<int>(layers.kinds.size());
    Costs& costs = layers.costs;
    costs.comm = device_.node_latency_ms;
    costs.bandwidth = 1e6 * device_.node_gb_per_s;
    costs.comm_between_nodes = device_.network_latency_ms;
    costs.bandwidth_between_nodes = 1e6 * device_.network_gb_per_s;
    costs.ranks_per_node = options_.ranks_per_node.value_or(std::max(
        1,
        static_cast<int>(device_.devices_per_node) / options_.tensor_parallel));
    costs.message_overhead = device_.message_overhead_ms;
    costs.overlap = options_.overlap;
    costs.has_units = true;
    DescribeModel();
    DescribeJob();
    return std::move(result_);
  }

 private:
  // To a nanosecond, so that the file stays readable.
  static double Rounded(double time) { return std::round(time * 1e6) / 1e6; }

  double Time(const Work& work) const {
    const double devices = options_.tensor_parallel;
    const double link = devices <= device_.devices_per_node
                            ? device_.node_gb_per_s
                            : device_.network_gb_per_s;
    return Rounded(tokens_ *
                   (work.matmul_flops / (1e9 * device_.matmul_tflops) +
                    work.attention_flops / (1e9 * device_.attention_tflops) +
                    work.traffic / (1e6 * device_.memory_gb_per_s) +
                    work.summed * 2 * (devices - 1) / (1e6 * link)));
  }

  template <typename... Args>
  void Say(const absl::FormatSpec<Args...>& format, const Args&... args) {
    result_.assumptions.push_back(absl::StrFormat(format, args...));
  }

  void DescribeModel() {
    Say("The model is a %s of %s, %g wide, with %g words and a %s output "
        "layer.",
        shape_.type, Count(std::ssize(shape_.blocks), "block", "blocks"),
        shape_.hidden, shape_.vocabulary, shape_.is_tied ? "tied" : "separate");
    const auto weights = static_cast<double>(result_.num_weights);
    Say("It has %d weights (%.4g %s).", result_.num_weights,
        weights / (weights < 1e9 ? 1e6 : 1e9),
        weights < 1e9 ? "million" : "billion");
    if (multi_token_weights_ > 0) {
      Say("Of these, %d are its multi-token heads'. Without them it has %d; "
          "set "
          "\"num_nextn_predict_layers\" to 0 for that.",
          multi_token_weights_, result_.num_weights - multi_token_weights_);
    }
    if (!shape_.outer_type.empty())
      Say("Only the text model of this %s is counted.",
          Printable(shape_.outer_type));
    if (shape_.experts_per_token > 0) {
      Say("Each token takes %g of %g experts, evenly, and a rank holds all "
          "those "
          "of its layers.",
          shape_.experts_per_token, shape_.experts);
    }
    if (shape_.positions > 0 && options_.sequence > shape_.positions) {
      Say("The sequence is longer than the model's %g positions.",
          shape_.positions);
    }
  }

  void DescribeJob() {
    const Costs& costs = result_.layers.costs;
    Say("A microbatch is %s of %d tokens, in 16 bits.",
        Count(options_.rows, "row", "rows"), options_.sequence);
    Say("Attention is %s, and the layers save what %s does.",
        options_.eager_attention ? "eager" : "fused",
        options_.transformers_kernels ? "Hugging Face's code" : "Megatron");
    Say("A weight takes %g bytes for itself, %g for its gradient and %g in the "
        "optimiser.",
        bytes_.weight, bytes_.gradient, bytes_.optimizer);
    if (options_.shards > 1) {
      Say("%d replicas share the weights and the optimiser. Two layers at a "
          "time "
          "are gathered, beside the compute.",
          options_.shards);
    }
    if (options_.tensor_parallel > 1) {
      Say("A rank is %d devices, which split its weights and all activations. "
          "Memory is that of one.",
          options_.tensor_parallel);
    }
    Say("%s reaches %g TFLOPS in products, %g in attention, and %g GB/s in "
        "memory.",
        Printable(device_.name), device_.matmul_tflops,
        device_.attention_tflops, device_.memory_gb_per_s);
    Say("A node has %s. Messages go at %g GB/s in it and %g between nodes, and "
        "take %g ms from each end.",
        Count(costs.ranks_per_node, "rank", "ranks"), device_.node_gb_per_s,
        device_.network_gb_per_s, costs.message_overhead);
    Say("Copies to and from the host go at %g GB/s.", device_.host_gb_per_s);
    if (options_.output_pieces > 1)
      Say("The output layer is in %d pieces.", options_.output_pieces);
    if (costs.overlap > 0)
      Say("A pair hides %s of its shorter half.", Percent(costs.overlap));
    Say("Not counted: reductions over replicas, the CUDA context, NCCL's own "
        "buffers, and fragmentation.");
  }

  const ModelShape& shape_;
  const DeviceSpeeds& device_;
  const EstimateOptions& options_;
  const WeightBytes bytes_;
  // One device's share of a microbatch.
  const double tokens_;
  int64_t multi_token_weights_ = 0;
  int pieces_ = 0;
  Estimate result_;
};

}  // namespace
}  // namespace estimate

absl::StatusOr<Estimate> EstimateLayers(std::string_view config,
                                        const DeviceSpeeds& device,
                                        const EstimateOptions& options) {
  PIPELOOM_ASSIGN_OR_RETURN(const estimate::ModelShape shape,
                            estimate::ReadModelShape(config));
  PIPELOOM_RETURN_IF_ERROR(estimate::CheckEstimateOptions(shape, options));
  estimate::Accountant accountant(shape, device, options);
  accountant.Add('E', EmbeddingLedger(shape, options));
  for (const auto& block : shape.blocks)
    accountant.Add('t', BlockLedger(shape, block, options));
  // Hugging Face's code builds no such head.
  for (int i = 0; !options.transformers_kernels && i < shape.multi_token_heads;
       ++i)
    accountant.Add('m', MultiTokenLedger(shape, options));
  for (int piece = 0; piece < options.output_pieces; ++piece)
    accountant.Add('L', OutputLedger(shape, options, piece));
  Estimate result = std::move(accountant).Finish();
  PIPELOOM_RETURN_IF_ERROR(CheckLayerCosts(result.layers));
  return result;
}

std::string ConfigPath(std::string_view path) {
  std::error_code ignored;
  const std::filesystem::path given(path);
  return is_directory(given, ignored) ? given / "config.json" : given;
}

}  // namespace pipeloom

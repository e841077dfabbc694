#include "pipeloom/ir/estimate.h"

#include <iostream>
#include <memory>
#include <string>

#include "absl/strings/str_join.h"
#include "cli/commands.h"
#include "cli/common.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/layers_io.h"
#include "pipeloom/ir/status_macros.h"
#include "support/strings.h"

namespace pipeloom::cli {
namespace {

struct EstimateFlags {
  const CLI::App* app = nullptr;
  std::string config;
  std::string device = "a100";
  std::string attention = "fused";
  std::string kernels = "fused";
  bool print_device = false;
  EstimateOptions options;
  Output output;
};

absl::StatusOr<Exit> RunEstimate(const EstimateFlags& flags) {
  const Output& output = flags.output;
  const std::string config = ConfigPath(flags.config);
  PIPELOOM_RETURN_IF_ERROR(output.Check({config, flags.device}));
  PIPELOOM_RETURN_IF_ERROR(output.Format().status());
  PIPELOOM_ASSIGN_OR_RETURN(const DeviceSpeeds device,
                            LoadDevice(flags.device));
  if (flags.print_device) {
    PIPELOOM_RETURN_IF_ERROR(output.Write(SerializeDevice(device)));
    return Exit::kSuccess;
  }
  for (const char* needed : {"CONFIG", "--sequence"}) {
    if (flags.app->count(needed) == 0)
      return absl::InvalidArgumentError(std::string(needed) + " is required");
  }
  EstimateOptions options = flags.options;
  options.eager_attention = flags.attention == "eager";
  options.transformers_kernels = flags.kernels == "transformers";
  PIPELOOM_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(config));
  const absl::StatusOr<Estimate> estimate =
      EstimateLayers(bytes, device, options);
  if (!estimate.ok()) return WithPlace(DisplayName(config), estimate.status());
  PIPELOOM_RETURN_IF_ERROR(output.Write(SerializeLayerCosts(estimate->layers)));
  const std::string text = absl::StrJoin(estimate->assumptions, "\n") + "\n";
  // Standard output may hold the file, for the next program to read.
  if (IsStream(output.path())) {
    std::cerr << text;
  } else {
    PIPELOOM_RETURN_IF_ERROR(Output().Write(text));
  }
  return Exit::kSuccess;
}

}  // namespace

Command AddEstimate(CLI::App& parent) {
  const auto flags = std::make_shared<EstimateFlags>();
  CLI::App& app = *parent.add_subcommand(
      "estimate", "Turn a Hugging Face config into the costs of its layers");
  flags->app = &app;
  const auto add = [&](const char* name, auto& value, const char* type,
                       const char* help) {
    app.add_option(name, value, help)->type_name(type)->check(RefuseOddNumber);
  };
  EstimateOptions& options = flags->options;
  app.add_option("CONFIG", flags->config, "A config.json, or its folder")
      ->check(RefuseEmpty);
  add("--sequence", options.sequence, "N", "The tokens in a row");
  add("--rows", options.rows, "N",
      "The rows of a microbatch; the default is 1");
  app.add_option("--device", flags->device,
                 "a100, the default, h100, h200 or a device file")
      ->type_name("DEVICE")
      ->check(RefuseEmpty);
  app.add_option("--attention", flags->attention,
                 "With eager, attention keeps its matrix; the default is fused")
      ->check(CLI::IsMember({"fused", "eager"}));
  app.add_option("--kernels", flags->kernels,
                 "Whose code the layers run; the default, fused, is Megatron's")
      ->check(CLI::IsMember({"fused", "transformers"}));
  add("--tensor-parallel", options.tensor_parallel, "N",
      "The devices that split each layer");
  add("--shards", options.shards, "N",
      "The replicas that share a rank's weights and optimiser state");
  add("--bytes-per-weight", options.bytes_per_weight, "X",
      "With its gradient and optimiser state; the default is 18");
  add("--ranks-per-node", options.ranks_per_node, "N",
      "Of the pipeline; the default is as many as fit");
  add("--overlap", options.overlap, "X",
      "The share of a pair's shorter half that is hidden; the default is 0");
  add("--output-pieces", options.output_pieces, "N",
      "Cut the output layer by vocabulary into this many layers");
  app.add_flag("--print-device", flags->print_device,
               "Write the device's file instead, to copy and edit")
      ->excludes("CONFIG");
  flags->output.AddFormatTo(app, {"json"});
  flags->output.AddFileTo(app);
  return {&app, [flags] { return RunEstimate(*flags); }};
}

}  // namespace pipeloom::cli

#include "examples/train_gpt/flags.h"

#include <CLI/CLI.hpp>
#include <iostream>
#include <optional>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"

namespace gpt {
namespace {

// CLI11's own range lets a NaN through.
CLI::Validator Between(double low, double high) {
  return {
      [=](const std::string& text) -> std::string {
        double value = 0;
        if (absl::SimpleAtod(text, &value) && value >= low && value <= high) {
          return "";
        }
        return absl::StrFormat("\"%s\" is not a number from %.10g to %.10g",
                               text, low, high);
      },
      ""};
}

}  // namespace

std::optional<int> ParseFlags(int argc, char** argv, Flags& flags) {
  CLI::App app("Trains a byte-level GPT on a pipeline schedule.", "train_gpt");
  app.option_defaults()->always_capture_default()->take_last();
  const CLI::Validator count = Between(1, 1 << 20);
  const CLI::Validator period = Between(0, 1e9);
  const auto group = [&](const char* name) {
    app.option_defaults()->group(name);
  };
  const auto path = [&](const char* name, std::string& value, const char* type,
                        const char* help) {
    app.add_option(name, value, help)->type_name(type);
  };

  group("Pipeline");
  app.add_option("--schedule", flags.schedule,
                 "A file, or NAME:p=RANKS,m=MICROBATCHES[,v=STAGES_PER_RANK]")
      ->type_name("SCHEDULE")
      ->required();
  path("--transport", flags.transport, "NAME",
       "local (ranks are threads), gloo or nccl (ranks are processes)");
  path("--layers", flags.layers, "FILE",
       "Each stage's layers, from pipeloom tune --layers; else an even split");
  path("--costs", flags.costs, "FILE", "Costs by which to order the messages");
  app.add_option("--data-parallel", flags.data_parallel,
                 "The number of pipelines that share each batch")
      ->check(count);
  app.add_option("--threads", flags.threads,
                 "Compute threads per rank; else a share of the cores")
      ->check(Between(1, 1024));
  app.add_option("--timeout", flags.timeout_seconds,
                 "How long a rank may go without progress")
      ->type_name("SECONDS")
      ->check(Between(0.001, 1e6));

  group("Model");
  ModelFlags& model = flags.model;
  app.add_option("--blocks", model.blocks, "Transformer blocks")->check(count);
  app.add_option("--width", model.width, "Features per token")->check(count);
  app.add_option("--heads", model.heads, "Attention heads")->check(count);
  app.add_option("--context", model.context, "Tokens per row")->check(count);
  app.add_option("--vocabulary", model.vocabulary,
                 "Outputs per token; 12 times the width cost about one block")
      ->check(Between(256, 1 << 24));
  app.add_flag("--untied", model.untied,
               "Give the output layer a matrix other than the embedding's");
  app.add_option("--output-pieces", model.output_pieces,
                 "Cut the output layer by vocabulary into this many layers")
      ->check(Between(1, 256));
  std::string dtype;
  app.add_option("--dtype", dtype, "float32, or float64 under --check")
      ->check(CLI::IsMember({"float32", "float64"}));
  app.add_option("--seed", model.seed, "Of the weights and the batches");

  group("Training");
  path("--text", flags.text, "FILE", "Else this project's README and docs");
  const CLI::Option* steps =
      app.add_option("--steps", flags.steps,
                     "The step to stop after; 5 under --check")
          ->check(Between(1, 1e9));
  app.add_option(
         "--batch", flags.batch,
         "Rows per step; else 16, or one per microbatch if that is more")
      ->check(count);
  app.add_option("--learning-rate", flags.learning_rate,
                 "AdamW's, after warm-up")
      ->check(Between(0, 1e3));
  app.add_option("--clip", flags.clip, "The largest gradient norm; 0 for none")
      ->check(Between(0, 1e9));
  app.add_option("--validate-every", flags.validate_every,
                 "Steps between validation losses; 0 for none")
      ->check(period);
  path("--checkpoint", flags.checkpoint, "FOLDER",
       "Save there, and resume from the newest checkpoint there");
  app.add_option("--checkpoint-every", flags.checkpoint_every,
                 "Steps between checkpoints; the last step is always saved")
      ->check(period);
  app.add_flag("--change-recipe", flags.change_recipe,
               "Resume with another text, seed, batch, learning rate or clip");
  app.add_flag("--check", flags.check,
               "Also train unpipelined; exit 1 if losses or gradients differ");

  group("Output");
  app.add_option("--log-every", flags.log_every, "Steps between printed lines")
      ->check(period);
  path("--log", flags.log, "FILE", "Append a line of JSON for every step");
  path("--trace", flags.trace, "FILE",
       "Write a Perfetto timeline of all ranks");
  path("--profile", flags.profile, "FILE",
       "Write measured costs per stage, and per layer beside them");
  path("--flight-record", flags.flight_record, "FOLDER",
       "Record every action, for pipeloom diagnose");

  try {
    app.parse(argc, argv);
    if (model.width % model.heads != 0) {
      throw CLI::ValidationError(
          "--heads", absl::StrFormat("%d does not divide the width, %d",
                                     model.heads, model.width));
    }
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    std::cerr << "train_gpt: " << error.what() << " (see --help)\n";
    return 2;
  }
  model.float64 = dtype.empty() ? flags.check : dtype == "float64";
  if (flags.check && steps->count() == 0) flags.steps = kCheckSteps;
  return std::nullopt;
}

}  // namespace gpt

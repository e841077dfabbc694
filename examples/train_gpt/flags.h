// The trainer's command line.

#ifndef PIPELOOM_EXAMPLES_TRAIN_GPT_FLAGS_H_
#define PIPELOOM_EXAMPLES_TRAIN_GPT_FLAGS_H_

#include <cstdint>
#include <optional>
#include <string>

namespace gpt {

inline constexpr int kCheckSteps = 5;

struct ModelFlags {
  int blocks = 4;
  int width = 64;
  int heads = 4;
  int context = 64;
  // Only the first 256 tokens occur; more make the output layer costlier.
  int vocabulary = 256;
  bool untied = false;
  bool float64 = false;
  uint64_t seed = 0;
  int output_pieces = 1;

  // The embedding, the blocks and the output layer's pieces.
  int num_layers() const { return 1 + blocks + output_pieces; }
};

// An empty path turns its feature off.
struct Flags {
  ModelFlags model;

  std::string schedule;
  std::string layers;
  std::string costs;
  std::string transport = "local";
  int data_parallel = 1;
  std::optional<int> threads;
  double timeout_seconds = 300;

  std::string text;
  int64_t steps = 150;
  std::optional<int> batch;
  double learning_rate = 3e-3;
  double clip = 1.0;
  int log_every = 10;
  int validate_every = 50;
  std::string checkpoint;
  int checkpoint_every = 50;
  bool change_recipe = false;
  bool check = false;

  std::string log;
  std::string trace;
  std::string profile;
  std::string flight_record;
};

// Fills in `flags`, or returns the status to exit with after printing the help
// or what is wrong.
std::optional<int> ParseFlags(int argc, char** argv, Flags& flags);

}  // namespace gpt

#endif  // PIPELOOM_EXAMPLES_TRAIN_GPT_FLAGS_H_

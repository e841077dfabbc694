// What a Hugging Face config says of a model's sizes.

#ifndef PIPELOOM_IR_SRC_ESTIMATE_MODEL_SHAPE_H_
#define PIPELOOM_IR_SRC_ESTIMATE_MODEL_SHAPE_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace pipeloom::estimate {

enum class Norm {
  kLayer,
  kRms,
  // Gemma's, which scales before it rounds to 16 bits.
  kRmsInFloat,
};

// Sizes are doubles, since their products pass any integer.
struct ModelShape {
  struct Block {
    bool has_experts = false;
    // Zero if it sees the whole sequence.
    double window = 0;
  };

  std::string type;
  // That of the config around it, whose other parts are left out.
  std::string outer_type;
  std::vector<Block> blocks;
  int multi_token_heads = 0;
  double vocabulary = 0;
  double hidden = 0;
  // Learned ones. Zero stands for rotary.
  double positions = 0;
  bool is_tied = false;
  bool caps_logits = false;

  Norm norm = Norm::kRms;
  // Each half of a block ends in a norm too.
  bool norms_after = false;
  bool norms_heads = false;

  double heads = 0;
  double key_heads = 0;
  double key_size = 0;
  double value_size = 0;
  bool biases_qkv = false;
  bool biases_output = false;
  bool caps_attention = false;
  // For latent attention, where `key_rank` is not zero. `query_rank` may be.
  double query_rank = 0;
  double key_rank = 0;
  double rotary_size = 0;

  double intermediate = 0;
  bool is_gated = true;
  bool biases_mlp = false;
  std::string activation;

  double experts = 0;
  double experts_per_token = 0;
  double expert_intermediate = 0;
  double shared_intermediate = 0;
  bool gates_shared = false;
  bool routes_in_float = false;

  bool drops_embedding = false;
  bool drops_attention = false;
  bool drops_residual = false;
};

// A key that is left out has the default of transformers 5.
absl::StatusOr<ModelShape> ReadModelShape(std::string_view config);

}  // namespace pipeloom::estimate

#endif  // PIPELOOM_IR_SRC_ESTIMATE_MODEL_SHAPE_H_

#include "ir/src/estimate/model_shape.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "pipeloom/ir/layers.h"
#include "pipeloom/ir/status_macros.h"
#include "support/json.h"
#include "support/text.h"

namespace pipeloom::estimate {
namespace {

using Json = nlohmann::json;

// For each type, the keys that its code reads, with their defaults. A null is
// worked out from the others. Those of "like" hold unless they are given again.
constexpr char kFamilies[] = R"({
"gpt2": {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12,
  "n_head": 12, "n_inner": null, "activation_function": "gelu_new",
  "resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1,
  "add_cross_attention": false, "tie_word_embeddings": true},
"mistral": {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
  "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
  "head_dim": null, "hidden_act": "silu", "attention_dropout": 0,
  "tie_word_embeddings": false, "sliding_window": 4096},
"ministral": {"like": "mistral", "layer_types": null},
"ministral3": {"like": "mistral", "vocab_size": 131072, "num_hidden_layers": 34,
  "head_dim": 128, "sliding_window": null},
"mixtral": {"like": "mistral", "sliding_window": null, "num_local_experts": 8,
  "num_experts_per_tok": 2},
"llama": {"like": "mistral", "intermediate_size": 11008,
  "num_key_value_heads": null, "sliding_window": null, "attention_bias": false,
  "mlp_bias": false},
"qwen2": {"like": "mistral", "vocab_size": 151936, "intermediate_size": 22016,
  "num_key_value_heads": 32, "use_sliding_window": false,
  "max_window_layers": 28, "layer_types": null},
"qwen3": {"like": "qwen2", "head_dim": 128, "attention_bias": false},
"qwen2_moe": {"like": "qwen2", "hidden_size": 2048, "intermediate_size": 5632,
  "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 16,
  "decoder_sparse_step": 1, "mlp_only_layers": null, "num_experts": 60,
  "num_experts_per_tok": 4, "moe_intermediate_size": 1408,
  "shared_expert_intermediate_size": 5632, "qkv_bias": true},
"qwen3_moe": {"like": "qwen2", "hidden_size": 2048, "intermediate_size": 6144,
  "num_hidden_layers": 24, "num_key_value_heads": 4, "attention_bias": false,
  "max_window_layers": 0, "decoder_sparse_step": 1, "mlp_only_layers": null,
  "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
"gemma": {"like": "mistral", "vocab_size": 256000, "hidden_size": 3072,
  "intermediate_size": 24576, "num_hidden_layers": 28,
  "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 256,
  "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": true,
  "attention_bias": false, "sliding_window": null},
"gemma2": {"like": "gemma", "hidden_size": 2304, "intermediate_size": 9216,
  "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
  "hidden_activation": "gelu_pytorch_tanh", "sliding_window": 4096,
  "sliding_window_pattern": 2, "layer_types": null,
  "final_logit_softcapping": 30, "attn_logit_softcapping": 50},
"gemma3_text": {"like": "gemma2", "vocab_size": 262208,
  "sliding_window_pattern": 6, "final_logit_softcapping": null,
  "attn_logit_softcapping": null},
"deepseek_v2": {"like": "llama", "first_k_dense_replace": 0, "kv_lora_rank": 512,
  "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
  "v_head_dim": 128, "n_routed_experts": 64, "n_shared_experts": 2,
  "num_experts_per_tok": null, "moe_intermediate_size": 1407,
  "num_nextn_predict_layers": 0, "moe_layer_freq": 1},
"deepseek_v3": {"like": "deepseek_v2", "vocab_size": 129280, "hidden_size": 7168,
  "intermediate_size": 18432, "num_hidden_layers": 61,
  "num_attention_heads": 128, "first_k_dense_replace": 3,
  "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8,
  "moe_intermediate_size": 2048},
"kimi_k2": {"like": "deepseek_v3"}})";

// Other names that transformers takes for a key.
constexpr std::pair<const char*, const char*> kOtherNames[] = {
    {"n_embd", "hidden_size"},
    {"n_layer", "num_hidden_layers"},
    {"n_head", "num_attention_heads"},
    {"n_positions", "max_position_embeddings"},
    {"num_experts", "num_local_experts"},
    {"num_local_experts", "num_experts"},
    {"n_routed_experts", "num_local_experts"}};

// The text model of a config that does not name it.
constexpr std::pair<const char*, const char*> kTextModels[] = {
    {"gemma3", "gemma3_text"},  {"mistral3", "mistral"},
    {"llava", "llama"},         {"paligemma", "gemma"},
    {"qwen2_vl", "qwen2"},      {"qwen2_vl_text", "qwen2"},
    {"qwen2_5_vl", "qwen2"},    {"qwen2_5_vl_text", "qwen2"},
    {"qwen3_vl_text", "qwen3"}, {"qwen3_vl_moe_text", "qwen3_moe"}};

Json DefaultsOf(const Json& families, const std::string& type) {
  const Json& own = families[type];
  Json all = own.contains("like")
                 ? DefaultsOf(families, own["like"].get<std::string>())
                 : Json::object();
  all.update(own);
  return all;
}

// A config over its defaults. After a fault it gives harmless values, and keeps
// the first.
class ConfigReader {
 public:
  ConfigReader(const Json& config, Json defaults)
      : values_(std::move(defaults)) {
    defaults_ = values_;
    for (auto& [key, value] : values_.items()) {
      if (config.contains(key)) value = config[key];
      for (const auto& [name, other] : kOtherNames) {
        if (key == name && config.contains(other) && !config[other].is_null() &&
            (!config.contains(key) || key.starts_with("n_")))
          value = config[other];
      }
    }
  }

  bool Reads(const char* key) const { return values_.contains(key); }
  bool IsSet(const char* key) const {
    return Reads(key) && !values_[key].is_null();
  }
  const Json& Value(const char* key) const {
    static const auto* const null = new Json;
    return !Reads(key) ? *null : IsSet(key) ? values_[key] : defaults_[key];
  }

  // A null stands for `otherwise`, and without that is a fault.
  double Size(const char* key, std::optional<double> otherwise = std::nullopt,
              int least = 1, int most = 1 << 24) {
    if (!IsSet(key) && otherwise) return *otherwise;
    const Json& value = Value(key);
    if (!IsSet(key)) {
      Refuse(Quoted(key) + " is null or missing, and must be a number");
      return 1;
    }
    const absl::StatusOr<double> number = JsonNumber(value, Quoted(key));
    status_.Update(number.status());
    if (!number.ok()) return 1;
    if (*number >= least && *number <= most && *number == std::floor(*number))
      return *number;
    Refuse(absl::StrFormat("%s is %g, and must be a whole number from %d to %d",
                           Quoted(key), *number, least, most));
    return 1;
  }

  bool Flag(const char* key) {
    const Json& value = Value(key);
    if (!value.is_null() && !value.is_boolean())
      Refuse(Quoted(key) + " must be true or false");
    return value == true;
  }

  bool Drops(const char* key) {
    if (!IsSet(key)) return false;
    const absl::StatusOr<double> share = JsonNumber(Value(key), Quoted(key));
    status_.Update(share.status());
    if (share.ok() && (*share < 0 || *share > 1))
      Refuse(absl::StrFormat("%s is %g, and must be from 0 to 1", Quoted(key),
                             *share));
    return share.value_or(0) > 0;
  }

  std::string Name(const char* key) {
    if (Value(key).is_string()) return Value(key).get<std::string>();
    Refuse(Quoted(key) + " must be a string");
    return "";
  }

  Json List(const char* key) {
    if (IsSet(key) && !Value(key).is_array())
      Refuse(Quoted(key) + " must be a list");
    return Value(key).is_array() ? Value(key) : Json::array();
  }

  void MustDivide(const char* key, double part, const char* other,
                  double whole) {
    if (std::fmod(whole, part) == 0) return;
    Refuse(absl::StrFormat("%s is %g, which does not divide %s, %g",
                           Quoted(key), part, Quoted(other), whole));
  }

  void Refuse(const std::string& why) {
    status_.Update(absl::InvalidArgumentError(why));
  }
  const absl::Status& status() const { return status_; }

 private:
  Json values_, defaults_;
  absl::Status status_;
};

constexpr int kMostBlocks = kMaxLayers / 2;

void ReadGpt2(ConfigReader& config, ModelShape& shape) {
  shape.blocks.resize(
      static_cast<size_t>(config.Size("n_layer", {}, 1, kMostBlocks)));
  shape.hidden = config.Size("n_embd");
  shape.positions = config.Size("n_positions");
  shape.heads = shape.key_heads = config.Size("n_head");
  config.MustDivide("n_head", shape.heads, "n_embd", shape.hidden);
  shape.key_size = shape.value_size = shape.hidden / shape.heads;
  shape.intermediate = config.Size("n_inner", 4 * shape.hidden);
  shape.activation = config.Name("activation_function");
  shape.norm = Norm::kLayer;
  shape.is_gated = false;
  shape.biases_qkv = shape.biases_output = shape.biases_mlp = true;
  shape.drops_embedding = config.Drops("embd_pdrop");
  shape.drops_attention = config.Drops("attn_pdrop");
  shape.drops_residual = config.Drops("resid_pdrop");
  if (config.Flag("add_cross_attention"))
    config.Refuse("\"add_cross_attention\" is set, and cannot be estimated");
}

void ReadAttention(ConfigReader& config, ModelShape& shape) {
  const std::string& type = shape.type;
  shape.heads = shape.key_heads = config.Size("num_attention_heads");
  shape.drops_attention = config.Drops("attention_dropout");
  shape.biases_output = config.Flag("attention_bias");
  shape.biases_qkv =
      shape.biases_output || type == "qwen2" || config.Flag("qkv_bias");
  shape.caps_attention = config.IsSet("attn_logit_softcapping");
  shape.norms_heads = type.starts_with("qwen3") || type == "gemma3_text";
  if (config.Reads("kv_lora_rank")) {
    shape.query_rank = config.Size("q_lora_rank", 0);
    shape.key_rank = config.Size("kv_lora_rank");
    shape.rotary_size = config.Size("qk_rope_head_dim");
    shape.key_size = config.Size("qk_nope_head_dim") + shape.rotary_size;
    shape.value_size = config.Size("v_head_dim");
    return;
  }
  shape.key_heads = config.Size("num_key_value_heads", shape.heads);
  config.MustDivide("num_key_value_heads", shape.key_heads,
                    "num_attention_heads", shape.heads);
  if (!config.IsSet("head_dim"))
    config.MustDivide("num_attention_heads", shape.heads, "hidden_size",
                      shape.hidden);
  shape.key_size = shape.value_size =
      config.Size("head_dim", shape.hidden / shape.heads);
}

void ReadWindows(ConfigReader& config, ModelShape& shape) {
  const Json types = config.List("layer_types");
  if (!types.empty() && types.size() != shape.blocks.size()) {
    return config.Refuse(absl::StrFormat(
        R"("layer_types" has %d entries, and "num_hidden_layers" is %d)",
        types.size(), shape.blocks.size()));
  }
  if (shape.type == "llama" || shape.type == "gemma" || shape.key_rank > 0 ||
      (config.Reads("use_sliding_window") &&
       !config.Flag("use_sliding_window")))
    return;
  const double window = config.Size("sliding_window", 0, 0, 1 << 30);
  const int first = static_cast<int>(config.Size("max_window_layers", 0, 0));
  const int period = static_cast<int>(config.Size("sliding_window_pattern", 0));
  for (int i = 0; i < shape.blocks.size(); ++i) {
    const bool slides = !types.empty() ? types[i] == "sliding_attention"
                        : period > 0   ? (i + 1) % period != 0
                                       : i >= first;
    if (slides) shape.blocks[i].window = window;
  }
}

void ReadExperts(ConfigReader& config, ModelShape& shape) {
  for (const char* key :
       {"num_local_experts", "num_experts", "n_routed_experts"}) {
    if (config.Reads(key)) shape.experts = config.Size(key, 0, 0);
  }
  const int first =
      static_cast<int>(config.Size("first_k_dense_replace", 0, 0));
  if (shape.experts == 0 || first >= shape.blocks.size()) return;
  shape.experts_per_token = config.Size("num_experts_per_tok", {}, 1,
                                        static_cast<int>(shape.experts));
  shape.expert_intermediate =
      config.Size("moe_intermediate_size", shape.intermediate);
  shape.gates_shared = config.Reads("shared_expert_intermediate_size");
  shape.shared_intermediate = config.Size(
      "shared_expert_intermediate_size",
      config.Size("n_shared_experts", 0, 0) * shape.expert_intermediate, 0);
  if (config.Size("moe_layer_freq", 1) != 1)
    config.Refuse(
        "\"moe_layer_freq\" is not 1, which transformers and DeepSeek read "
        "differently");
  shape.routes_in_float = shape.key_rank > 0;
  const int period = static_cast<int>(config.Size("decoder_sparse_step", 1));
  const Json dense = config.List("mlp_only_layers");
  for (int i = first; i < shape.blocks.size(); ++i) {
    shape.blocks[i].has_experts =
        (i + 1) % period == 0 && std::count(dense.begin(), dense.end(), i) == 0;
  }
}

void ReadDecoder(ConfigReader& config, ModelShape& shape) {
  shape.blocks.resize(static_cast<size_t>(
      config.Size("num_hidden_layers", {}, 1, kMostBlocks)));
  shape.multi_token_heads =
      static_cast<int>(config.Size("num_nextn_predict_layers", 0, 0, 64));
  shape.hidden = config.Size("hidden_size");
  shape.intermediate = config.Size("intermediate_size");
  shape.norms_after = config.Reads("hidden_activation");
  shape.activation =
      config.Name(shape.norms_after ? "hidden_activation" : "hidden_act");
  shape.norm = shape.type.starts_with("gemma") ? Norm::kRmsInFloat : Norm::kRms;
  shape.caps_logits = config.IsSet("final_logit_softcapping");
  shape.biases_mlp = config.Flag("mlp_bias") &&
                     (shape.type == "llama" || shape.type == "deepseek_v2");
  ReadAttention(config, shape);
  ReadWindows(config, shape);
  ReadExperts(config, shape);
}

std::string TypeOf(const Json& config) {
  const Json type = config.value("model_type", Json());
  return type.is_string() ? type.get<std::string>() : "";
}

}  // namespace

absl::StatusOr<ModelShape> ReadModelShape(std::string_view bytes) {
  PIPELOOM_ASSIGN_OR_RETURN(Json config, ParseJson(bytes));
  PIPELOOM_RETURN_IF_ERROR(CheckIsObject(config));
  ModelShape shape = {.type = TypeOf(config)};
  if (Json text = config.value("text_config", Json()); text.is_object()) {
    shape.outer_type = shape.type;
    if (!TypeOf(text).empty()) shape.type = TypeOf(text);
    if (config.value("tie_word_embeddings", Json()).is_boolean() &&
        !text.contains("tie_word_embeddings"))
      text["tie_word_embeddings"] = config["tie_word_embeddings"];
    config = std::move(text);
  }
  for (const auto& [whole, text] : kTextModels) {
    if (shape.type != whole) continue;
    if (shape.outer_type.empty()) shape.outer_type = whole;
    shape.type = text;
  }
  const Json families = Json::parse(kFamilies);
  if (!families.contains(shape.type)) {
    std::vector<std::string> known;
    for (const auto& family : families.items()) known.push_back(family.key());
    return absl::InvalidArgumentError(absl::StrCat(
        shape.type.empty() ? "\"model_type\" is missing"
                           : "unknown \"model_type\" " + Quoted(shape.type),
        "; the known ones are ", absl::StrJoin(known, ", "),
        ". Any model can be profiled instead"));
  }
  ConfigReader reader(config, DefaultsOf(families, shape.type));
  shape.vocabulary = reader.Size("vocab_size");
  shape.is_tied = reader.Flag("tie_word_embeddings");
  (shape.type == "gpt2" ? ReadGpt2 : ReadDecoder)(reader, shape);
  PIPELOOM_RETURN_IF_ERROR(reader.status());
  return shape;
}

}  // namespace pipeloom::estimate

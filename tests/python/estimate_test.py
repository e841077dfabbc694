"""pipeloom.estimate, against transformers' own models and the profiler."""

import json

import pipeloom
import pytest
import torch
from pipeloom import Batch
from torch import nn

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
LATENT = EXPERTS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    # The CPU fuses attention only if values are as large as keys.
    "v_head_dim": 48,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
NO_DROPOUT = {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
MODELS = {
    "gpt2": {"n_positions": 64, **NO_DROPOUT},
    "gpt2, untied": {"n_inner": 192, "tie_word_embeddings": False, "attn_pdrop": 0},
    "llama": {},
    "llama, with biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"head_dim": 48},
    "mistral, with a window": {"sliding_window": 16},
    "ministral": {"head_dim": 32},
    "mixtral": {"num_local_experts": 4},
    "qwen2": {},
    "qwen3": {"head_dim": 64},
    "qwen2_moe": EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 96},
    "qwen3_moe": EXPERTS | {"num_experts": 6, "mlp_only_layers": [1]},
    "gemma": {"head_dim": 32},
    "gemma2": {"head_dim": 32},
    "gemma3_text": {"head_dim": 32, "sliding_window": 16},
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT | {"q_lora_rank": 48},
}
SEQUENCE = 64


def config_of(name):
    return transformers.AutoConfig.for_model(name.partition(",")[0], **SIZES | MODELS[name])


def build(config, **options):
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def count(model):
    return sum(weight.numel() for weight in model.parameters())


def layers_of(model, tokens):
    """Its blocks get what the model's own forward gives them."""
    body = model.base_model
    blocks = body.h if hasattr(body, "h") else body.layers
    calls = []
    hooks = [
        block.register_forward_pre_hook(lambda _, *given: calls.append(given), with_kwargs=True)
        for block in blocks
    ]
    with torch.no_grad():
        model(tokens, use_cache=False)
    for hook in hooks:
        hook.remove()

    def embed(tokens):
        hidden = model.get_input_embeddings()(tokens)
        if hasattr(body, "wpe"):
            hidden = body.drop(hidden + body.wpe(torch.arange(tokens.shape[1])))
        return hidden

    def predict(hidden):
        logits = model.lm_head((body.ln_f if hasattr(body, "ln_f") else body.norm)(hidden))
        cap = getattr(model.config, "final_logit_softcapping", None)
        return logits if cap is None else torch.tanh(logits / cap) * cap

    middle = [
        lambda hidden, block=block, call=call: block(hidden, *call[0][1:], **call[1])
        for block, call in zip(blocks, calls, strict=True)
    ]
    return [embed, *middle, predict]


def loss(logits, labels):
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("name", MODELS)
def test_the_weights_are_counted_exactly(name, tmp_path):
    config = config_of(name)
    config.save_pretrained(tmp_path)
    estimate = pipeloom.estimate(tmp_path, SEQUENCE)
    assert estimate.num_weights == count(build(config))
    # On one rank a tied weight is held once.
    parts = pipeloom.simulate("1f1b:p=1,m=1", layers=estimate.layers).memory_parts[0]
    assert parts["weights"] == pytest.approx(2 * estimate.num_weights, abs=1)


@pytest.mark.parametrize(
    "kind", sorted({name.partition(",")[0] for name in MODELS} | {"ministral3"})
)
def test_a_key_that_is_left_out_has_the_default_of_transformers(kind):
    given = {"num_hidden_layers": 4, "num_experts_per_tok": 2}
    given |= {"head_dim": 64} if kind == "ministral" else {}
    config = transformers.AutoConfig.for_model(kind, **given)
    with torch.device("meta"):
        wanted = count(build(config))
    assert pipeloom.estimate({"model_type": kind, **given}, 8).num_weights == wanted
    whole = json.loads(transformers.AutoConfig.for_model(kind).to_json_string(use_diff=False))
    short, full = ({**each, "num_experts_per_tok": 2} for each in ({"model_type": kind}, whole))
    assert pipeloom.estimate(short, 8192).layers == pipeloom.estimate(full, 8192).layers


@pytest.mark.parametrize(("attention", "rows"), [("fused", 1), ("fused", 2), ("eager", 2)])
@pytest.mark.parametrize("name", MODELS)
def test_activations_are_within_a_tenth_of_the_profile(name, attention, rows):
    config = config_of(name)
    torch.manual_seed(0)
    kernel = "sdpa" if attention == "fused" else "eager"
    model = build(config, dtype=torch.bfloat16, attn_implementation=kernel).train()
    tokens = torch.randint(3, 320, (rows, SEQUENCE))
    layers = layers_of(model, tokens)
    measured = pipeloom.profile_layers(layers, Batch(tokens, target=tokens), loss, repeats=1)
    estimated = pipeloom.estimate(
        config.to_dict(), SEQUENCE, rows=rows, attention=attention, kernels="transformers"
    ).layers
    assert measured.kinds == estimated.kinds == "EtttL"
    assert measured.boundary == estimated.boundary

    def kept(costs):
        before = sum(costs.memory_forward)
        return before, before + sum(costs.memory_input), *costs.memory_forward[1:]

    ratios = [ours / theirs for ours, theirs in zip(kept(estimated), kept(measured), strict=True)]
    print(name, attention, rows, *(f"{ratio:.3f}" for ratio in ratios))
    assert ratios == pytest.approx([1] * len(ratios), abs=0.1)


@pytest.mark.parametrize(("kernels", "wanted"), [("fused", 34), ("transformers", 56)])
def test_a_gpt_block_saves_the_known_bytes(kernels, wanted):
    config = {"model_type": "gpt2", **(NO_DROPOUT if kernels == "transformers" else {})}
    layers = pipeloom.estimate(config, 1024, kernels=kernels).layers
    assert layers.memory_forward[1] / 1024 / 768 == pytest.approx(wanted, abs=0.1)

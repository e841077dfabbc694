"""Models of transformers, as they are, on a Pipeline."""

import pytest
import torch
from pipeloom import Pipeline
from ranks import on_ranks
from torch.testing import assert_close
from whole_models import (
    DECODER,
    EXPERTS,
    FAMILIES,
    QUICK,
    SIZES,
    TEXT,
    WORDS,
    check_family,
    images,
    make,
    masked_tokens,
    tokens,
    translation,
)

TWO_STACKS = {"vocab_size": WORDS, "d_model": 16, "encoder_layers": 2, "decoder_layers": 2}
TWO_STACKS |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
TWO_STACKS |= {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "pad_token_id": 0}
TWO_STACKS |= {"decoder_start_token_id": 1, "bos_token_id": 1, "eos_token_id": 2}
SPEECH = {"num_mel_bins": 4, "max_source_positions": 5, "max_target_positions": 16}


def speech(length):
    return {"input_features": torch.randn(6, 4, 10), "labels": tokens(length)["labels"]}


# With the class of its head, its settings and its batches.
MORE = {
    "gemma2": ("CausalLM", DECODER | {"sliding_window": 4}, tokens),
    "phi3": ("CausalLM", TEXT, tokens),
    "opt": ("CausalLM", TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 8}, tokens),
    "bloom": ("CausalLM", TEXT, tokens),
    "qwen3_moe": (
        "CausalLM",
        DECODER | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8},
        tokens,
    ),
    "albert": ("MaskedLM", TEXT | {"embedding_size": 8}, masked_tokens),
    "deberta-v2": ("MaskedLM", TEXT | {"relative_attention": True}, masked_tokens),
    "bart": ("Seq2SeqLM", TWO_STACKS, translation),
    "whisper": ("SpeechSeq2Seq", TWO_STACKS | SPEECH, speech),
    "swin": (
        "ImageClassification",
        {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 2, "patch_size": 2},
        lambda length: images(2 * length),
    ),
}


def each_layer_apart(model, batch, **options):
    """The options for a schedule that cuts before every layer that it can share out."""
    with Pipeline(model, batch, **QUICK) as first:
        count, ranks = len(first.layer_names), first.schedule.num_ranks
    stages = count // ranks * ranks
    edges = [*range(stages), count]
    split = [(edges[i], edges[i + 1], i % 3 == 1) for i in range(stages)]
    return {"schedule": f"looped-bfs:p={ranks},m=3,v={stages // ranks}", "split": split, **options}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_trains_as_it_does_whole(name):
    make_model, batch_of = FAMILIES[name]
    by_microbatch = name in ("mixtral", "resnet")

    @on_ranks(3)
    def _(rank):
        check_family(make_model(), batch_of, by_microbatch)

    @on_ranks(2)
    def _(rank):
        check_family(make_model(), batch_of, by_microbatch)
        model = make_model()
        check_family(model, batch_of, by_microbatch, **each_layer_apart(model, batch_of(12)))


@pytest.mark.parametrize("name", MORE)
def test_more_families(name):
    head, settings, batch_of = MORE[name]

    @on_ranks(2)
    def _(rank):
        model = make(head, name, **settings)
        options = each_layer_apart(model, batch_of(12))
        check_family(model, batch_of, "num_experts" in settings, **options)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_models_own_checkpointing_and_outputs(reentrant):
    @on_ranks(2)
    def _(rank):
        model, twin = (make("CausalLM", "llama", **DECODER) for _ in range(2))
        twin.load_state_dict(model.state_dict())
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        batch = tokens(9) | {"output_hidden_states": True}
        pipeline = Pipeline(model, batch, **QUICK)
        wanted = twin(**batch)
        wanted.loss.backward()
        result = pipeline.step(batch, return_outputs=True)
        for name, weight in pipeline.named_parameters():
            assert_close(weight.grad, twin.get_parameter(name).grad, rtol=1e-4, atol=1e-6)
        unlabelled = pipeline.evaluate(batch | {"labels": None}, return_outputs=True)
        assert unlabelled.loss.isnan()
        for outputs in (result.outputs, unlabelled.outputs) if result.outputs else ():
            assert_close(torch.cat([each.logits for each in outputs]), wanted.logits)
            for place in range(SIZES["num_hidden_layers"] + 1):
                states = torch.cat([each.hidden_states[place] for each in outputs])
                assert_close(states, wanted.hidden_states[place])
        with pytest.raises(Exception, match="sets output_attentions, and did not for the example"):
            pipeline.step(batch | {"output_attentions": True})


@pytest.mark.parametrize("schedule", ["1f1b", "zb-v", "1f1b:p=1,m=3"])
def test_a_large_embedding_gets_a_dense_gradient(schedule):
    @on_ranks(1 if "p=1" in schedule else 2)
    def _(rank):
        model = make("CausalLM", "gpt2", **TEXT | {"vocab_size": 1 << 16})
        pipeline = check_family(model, tokens, schedule=schedule)
        assert not model.transformer.wte.sparse
        assert (pipeline.layers.tied_exchange or 0) > 0 or "p=1" in schedule

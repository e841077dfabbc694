"""Tiny models of many families, and a check of a Pipeline against the model left whole."""

import copy
import importlib

import pytest
import torch
from pipeloom import Batch, Pipeline
from ranks import assert_close_gradients
from torch.testing import assert_close

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
# Imported here, these cost no rank its seconds.
for name in "transformers.modeling_utils", "torch._dynamo", "torch.distributed.checkpoint":
    importlib.import_module(name)

ROWS, WORDS, MICROBATCHES = 6, 48, 3
QUICK = {"microbatches": MICROBATCHES, "seconds": 0.05, "progress": None, "timeout": 60}
SIZES = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": WORDS, "intermediate_size": 24, "pad_token_id": 0}
TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
EXPERTS |= {"experts_implementation": "eager"}


def tokens(length, masked=False):
    ids = torch.randint(3, WORDS, (ROWS, length))
    mask = torch.arange(length) < torch.randint(3, length + 1, (ROWS, 1))
    counted = mask & (torch.rand(ROWS, length) < 0.6 if masked else True)
    counted[:, 1] = True
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(counted, -100)}


def masked_tokens(length):
    return tokens(length, masked=True)


def translation(length):
    return tokens(length) | {"labels": tokens(length - 2)["labels"]}


def images(size):
    return {"pixel_values": torch.randn(ROWS, 3, size, size), "labels": torch.randint(2, (ROWS,))}


def make(head, kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **settings)
    return getattr(transformers, "AutoModelFor" + head).from_config(config)


def with_lora(model):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight)
    return model


T5 = {"vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 3, "num_heads": 2}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 2]}
# Each has its model, and its batch of a given length.
FAMILIES = {
    "gpt2": (lambda: make("CausalLM", "gpt2", **TEXT), tokens),
    "llama": (lambda: make("CausalLM", "llama", **DECODER), tokens),
    "qwen3 with lora": (lambda: with_lora(make("CausalLM", "qwen3", **DECODER)), tokens),
    "mixtral": (
        lambda: make("CausalLM", "mixtral", num_local_experts=4, **DECODER, **EXPERTS),
        tokens,
    ),
    "bert": (lambda: make("MaskedLM", "bert", **TEXT), masked_tokens),
    "t5": (lambda: make("Seq2SeqLM", "t5", decoder_start_token_id=0, **T5), translation),
    "vit": (
        lambda: make("ImageClassification", "vit", image_size=8, patch_size=4, **TEXT),
        lambda length: images(length + 3 & ~3) | {"interpolate_pos_encoding": True},
    ),
    "resnet": (
        lambda: make("ImageClassification", "resnet", **RESNET),
        lambda length: images(2 * length),
    ),
}


def without_dropout(model):
    """Batch norm keeps training."""
    for module in model.modules():
        module.training = isinstance(module, torch.nn.BatchNorm2d)
    return model


def reference_loss(model, batch, by_microbatch=False):
    """Batch norm and a balance loss can see only a microbatch."""
    if not by_microbatch:
        return model(**batch).loss
    parts = [each.kwargs for each in Batch(**batch).split(MICROBATCHES)]
    labels = [each["labels"] for each in parts]
    counts = [((each[:, 1:] if each.dim() > 1 else each) >= 0).sum() for each in labels]
    return sum(model(**p).loss * n for p, n in zip(parts, counts, strict=True)) / sum(counts)


def assert_trained_alike(pipeline, reference, **tolerance):
    assert_close_gradients(pipeline, reference, **tolerance)
    for name, buffer in pipeline.named_buffers():
        assert_close(buffer, reference.get_buffer(name), **tolerance)


def check_family(model, batch_of, by_microbatch=False, **options):
    """Their losses are in float32."""
    tolerance = {"rtol": 1e-4, "atol": 2e-6, "check_dtype": False}
    reference = copy.deepcopy(without_dropout(model))
    with Pipeline(model, batch_of(12), **QUICK | options) as pipeline:
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.02) for each in (pipeline, reference)]
        for length in 12, 7, 9:
            batch = batch_of(length)
            wanted = reference_loss(reference, batch, by_microbatch)
            wanted.backward()
            assert_close(pipeline.step(batch).loss, wanted, **tolerance)
            assert_trained_alike(pipeline, reference, **tolerance)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        wanted = reference_loss(reference.eval(), batch, by_microbatch)
        assert_close(pipeline.evaluate(batch).loss, wanted, **tolerance)
    return pipeline

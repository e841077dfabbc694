"""Hugging Face models whose loss a Pipeline must not take for a plain language model's."""

import copy

import pytest
import torch
from pipeloom import Pipeline
from ranks import assert_close_gradients, on_ranks
from torch.nn import functional
from torch.testing import assert_close
from whole_models import DECODER, EXPERTS, QUICK, ROWS, TEXT, make, masked_tokens, tokens


def train(model, batches, loss_fn=None):
    reference = copy.deepcopy(model.eval())
    pipeline = Pipeline(model, batches[0], loss_fn=loss_fn, **QUICK)
    for batch in batches:
        output = reference(**batch)
        (wanted := loss_fn(output, batch["labels"]) if loss_fn else output.loss).backward()
        assert_close(pipeline.evaluate(batch).loss.double(), wanted.double(), rtol=1e-5, atol=0)
        pipeline.step(batch)
    assert_close_gradients(pipeline, reference, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("switch", ["output_hidden_states", "output_attentions"])
def test_a_switch_is_not_taken_for_a_balance_loss(switch):
    @on_ranks(2)
    def _(rank):
        model = make("PreTraining", "bert", **TEXT, attn_implementation="eager", **{switch: True})
        batch = masked_tokens(9) | {"next_sentence_label": torch.randint(2, (ROWS,))}
        train(model, [batch])


def test_an_example_whose_rows_all_start_with_padding_shows_the_shift():
    @on_ranks(2)
    def _(rank):
        experts = EXPERTS | {"router_aux_loss_coef": 0.0}
        batches = [tokens(9), tokens(9)]
        batches[0]["labels"][:, 0] = -100
        train(make("CausalLM", "mixtral", num_local_experts=4, **DECODER, **experts), batches)


def test_a_loss_function_is_tried_though_the_model_gives_a_loss_of_its_own():
    def loss(output, labels):
        logits = output.logits[:, :-1].flatten(0, 1)
        return 0.5 * functional.cross_entropy(logits, labels[:, 1:].flatten())

    @on_ranks(2)
    def _(rank):
        train(make("CausalLM", "llama", **DECODER), [tokens(9), tokens(7)], loss)


def counted(batch):
    return batch | {"num_items_in_batch": 2 * (batch["labels"][:, 1:] >= 0).sum()}


@pytest.mark.parametrize("trains_with_count", [False, True])
def test_an_evaluation_may_reduce_otherwise_than_training(trains_with_count):
    @on_ranks(2)
    def _(rank):
        reference = copy.deepcopy(model := make("CausalLM", "llama", **DECODER).eval())
        forms = (counted, dict) if trains_with_count else (dict, counted)
        pipeline = Pipeline(model, forms[0](tokens(9)), **QUICK)
        for _ in range(2):
            reference(**(batch := forms[0](tokens(9)))).loss.backward()
            pipeline.step(batch)
            for form in *forms, *forms:
                batch = form(tokens(9))
                assert_close(
                    pipeline.evaluate(batch).loss,
                    reference(**batch).loss,
                    check_dtype=False,
                    rtol=1e-5,
                    atol=0,
                )
        assert_close_gradients(pipeline, reference, rtol=1e-4, atol=1e-7)


def test_a_count_that_the_example_lacked_is_refused_beside_a_balance_loss():
    @on_ranks(2)
    def _(rank):
        model = make("CausalLM", "mixtral", num_local_experts=4, **DECODER, **EXPERTS)
        pipeline = Pipeline(model, tokens(9), **QUICK)
        with pytest.raises(ValueError, match="num_items_in_batch, which the example lacked"):
            pipeline.step(counted(tokens(9)))

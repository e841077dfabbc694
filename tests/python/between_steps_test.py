"""What a trainer does between steps that is right for a whole model, and wrong for a part."""

import copy

import pytest
import torch
from pipeloom import Batch, Executor, ExecutorError, Pipeline, Stage
from ranks import (
    assert_close_gradients,
    data,
    device,
    everywhere,
    linear,
    mse,
    on_ranks,
    transport,
    twins,
    whole,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from whole_models import DECODER, QUICK, make, tokens


def test_a_late_penalty_on_a_stale_copy_of_another_ranks_weights_is_refused():
    @on_ranks(2)
    def _(rank):
        model, own = nn.ModuleList(twins(2)[0]), nn.Parameter(torch.randn(9, device=device()))
        penalised = []

        def loss(output, target):
            return mse(output, target) + sum(each.square().sum() for each in penalised)

        executor = Executor("1f1b:p=2,m=2", model[rank], loss, reduction="mean")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        x, y = data(8)

        def step(*more):
            penalised.extend(more)
            executor.step(Batch(x, target=y))
            optimizer.step()

        step()
        step(own, *model[1].parameters())
        with pytest.raises(ExecutorError, match="of stage 0 started from" if rank else None):
            step(*model[0].parameters())


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_one_optimiser_takes_sharded_weights_and_a_tied_one_that_stays_whole(kind):
    @on_ranks(4)
    def _(rank):
        model = make("CausalLM", "llama", tie_word_embeddings=True, **DECODER).eval()
        reference, batch = copy.deepcopy(model), tokens(9)
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
        with Pipeline(model, batch, mesh=mesh, shard=True, **QUICK) as pipeline:
            ours, theirs = (
                torch.optim.AdamW(each.parameters(), eps=1e-3, **{kind: True})
                for each in (pipeline, reference)
            )
            scaler = torch.amp.GradScaler("cpu")
            pipeline.step(batch, scaler=scaler)
            scaler.unscale_(ours)
            scaler.step(ours)
            reference(**batch).loss.backward()
            theirs.step()
            for name, weight in pipeline.named_parameters():
                assert_close(whole(weight), reference.get_parameter(name), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
@pytest.mark.parametrize("shard", [False, True])
def test_a_tied_weight_that_thaws_is_averaged_over_replicas(shard, schedule):
    @on_ranks(4)
    def _(rank):
        model = make("CausalLM", "llama", tie_word_embeddings=True, **DECODER).eval()
        model.lm_head.requires_grad_(False)
        reference, batches = copy.deepcopy(model), [tokens(9), tokens(9)]
        both = {name: torch.cat([each[name] for each in batches]) for name in batches[0]}
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
        own = batches[mesh["dp"].get_local_rank()]
        pipeline = Pipeline(model, own, mesh=mesh, shard=shard, schedule=schedule, **QUICK)
        for trains in False, True, False:
            for each in model, reference:
                each.zero_grad()
                each.lm_head.requires_grad_(trains)
            reference(**both).loss.backward()
            pipeline.step(own)
            assert_close_gradients(pipeline, reference, rtol=1e-4, atol=1e-6)


@everywhere
@pytest.mark.parametrize("alike", [True, False])
def test_tied_copies_may_not_drift_apart_between_evaluations(on, alike):
    def train(rank):
        stage, (x, y) = Stage(layer := linear(), tied={"both": "weight"}), data(8)
        executor = Executor("1f1b:p=2,m=2", stage, mse, transport=transport(), share_loss=True)
        for _ in range(4):
            executor.evaluate(Batch(x, target=y))
            layer.weight.data += 0.01 * (1 if alike else rank)

    @on_ranks(2, on)
    def _(rank):
        if alike:
            return train(rank)
        with pytest.raises(ExecutorError, match="no longer equals" if rank else None):
            train(rank)

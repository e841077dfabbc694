"""The profile of a model's layers, and the peaks that it predicts for real runs."""

import copy
import itertools

import pipeloom
import pytest
import torch
import torch.distributed as dist
from pipeloom import Batch, Executor, MemoryMeter, Stage
from ranks import on_ranks
from torch import nn
from torch.nn import functional

WIDTH, WORDS, MICROBATCHES = 64, 384, 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        hidden = [nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)]
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), *hidden)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def entropy(logits, labels):
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def gpt():
    head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS))
    tokens = torch.randint(WORDS, (2 * MICROBATCHES, 64))
    return [nn.Embedding(WORDS, WIDTH), *(Block() for _ in range(12)), head], tokens, tokens


def perceptron():
    """Each layer keeps its output, which the next keeps too. The optimiser weighs most."""
    layers = [nn.Sequential(nn.Linear(256, 256), nn.ReLU()) for _ in range(23)]
    rows = 32 * MICROBATCHES
    return [*layers, nn.Linear(256, 256)], torch.randn(rows, 256), torch.randint(256, (rows,))


def peak_of_a_run(schedule, layers, split, costs, batch, optimizer):
    mine = schedule.stages_of(dist.get_rank())
    with MemoryMeter() as meter:
        parts = [copy.deepcopy(nn.Sequential(*layers[slice(*split[i][:2])])) for i in mine]
        stages = [Stage(part, recompute=split[i][2]) for i, part in zip(mine, parts, strict=True)]
        update = optimizer(nn.ModuleList(parts).parameters())
        with Executor(schedule, stages, entropy, costs=costs) as executor:
            for _ in range(2):
                executor.step(batch)
                update.step()
                update.zero_grad(set_to_none=False)
    return meter.peak


def even(count, stages, recompute):
    edges = [count * stage // stages for stage in range(stages + 1)]
    return [(*pair, recompute) for pair in itertools.pairwise(edges)]


@pytest.mark.parametrize("model", [gpt, perceptron])
def test_each_ranks_peak_is_predicted(model):
    @on_ranks(3)
    def _(rank):
        torch.set_default_dtype(torch.float32)
        layers, x, y = model()
        batch = Batch(x, target=y)

        def optimizer(weights):
            return torch.optim.AdamW(weights, foreach=model is gpt)

        example = batch.split(MICROBATCHES)[0]
        shared = [pipeloom.profile_layers(layers, example, entropy, optimizer=optimizer, repeats=1)]
        dist.broadcast_object_list(shared)
        (profile,) = shared
        cases = []
        for generator in pipeloom.generators():
            if not generator.forward_only:
                schedule = pipeloom.generate(generator.name, 3, MICROBATCHES)
                for recompute in False, True:
                    split = even(len(layers), schedule.num_stages, recompute)
                    cases.append((schedule, split, None))
        usual = max(pipeloom.simulate("1f1b:p=3,m=6", layers=profile).peak_memory)
        for share in (0.75, 1, 1.3) if model is gpt else (1, 1.1):
            limit = round(share * usual)
            tuned = pipeloom.tune(3, 6, layers=profile, max_memory=f"{limit}B", iterations=300)
            cases.append((tuned.schedule, tuned.split, limit))
        faults = []
        for schedule, split, limit in cases:
            costs = pipeloom.stage_costs(schedule, layers=profile, split=split)
            predicted = schedule.simulate(costs).peak_memory[rank]
            peak = peak_of_a_run(schedule, layers, split, costs, batch, optimizer)
            line = f"{model.__name__} {schedule.name} {split[0][2]} {rank} {peak / predicted:.3f}"
            print(line + "\n", end="", flush=True)
            if not 0.95 <= peak / predicted <= 1.05 or peak > (limit or peak):
                faults.append(line)
        assert not faults


def test_a_microbatchs_loss_is_kept_without_its_terms():
    @on_ranks(1)
    def _(rank):
        batch = Batch(torch.randn(8, WIDTH), target=torch.randn(8, WIDTH))
        result = Executor("gpipe:p=1,m=2", nn.Linear(WIDTH, WIDTH), functional.mse_loss).step(batch)
        assert [each.untyped_storage().nbytes() for each in result.microbatch_losses] == [8, 8]


def test_a_profile_leaves_the_model_as_it_was(tmp_path):
    @on_ranks(1)
    def _(rank):
        first, head = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS, bias=False)
        head.weight = first.weight
        layers = nn.Sequential(first, nn.Sequential(nn.BatchNorm1d(8), nn.Dropout()), head)
        tokens = torch.randint(WORDS, (16,))
        first.weight.grad = gradient = torch.ones_like(first.weight)
        before, state = copy.deepcopy(layers.state_dict()), torch.get_rng_state()
        example = Batch(tokens, target=tokens)
        profile = pipeloom.profile_layers(layers, example, entropy, optimizer=torch.optim.Adam)
        torch.testing.assert_close(layers.state_dict(), before, rtol=0, atol=0)
        assert torch.equal(torch.get_rng_state(), state)
        assert first.weight.grad is gradient and gradient.eq(1).all()
        assert layers[1][0].weight.grad is None

        table = first.weight.nbytes
        assert profile.weights[::2] == profile.gradients[::2] == [table, table]
        assert profile.tied_copy == pytest.approx([0, 0, 4 * table], abs=16)
        assert profile.boundary == [16 * 8 * 8, 16 * 8 * 8, 0]
        assert min(profile.forward + profile.backward_weight) > 0
        profile.save(tmp_path / "layers.json")
        assert pipeloom.LayerCosts.load(tmp_path / "layers.json") == profile


def test_a_layer_that_fails_is_named():
    @on_ranks(1)
    def _(rank):
        layers = [nn.Linear(4, 4), nn.Linear(5, 5)]
        example = Batch(torch.ones(2, 4), target=torch.zeros(2, dtype=torch.int64))
        with pytest.raises(pipeloom.ExecutorError, match=r"layer 1: .*cannot be multiplied"):
            pipeloom.profile_layers(layers, example, entropy)
        assert all(weight.grad is None for weight in nn.ModuleList(layers).parameters())

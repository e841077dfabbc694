"""What a Pipeline chooses, what it leaves alone, and its replicas."""

import copy
import json
import re

import pytest
import torch
import torch.distributed as dist
from pipeloom import Batch, ExecutorError, MemoryMeter, Pipeline
from ranks import assert_close_gradients, block, data, linear, mse, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from whole_models import DECODER, FAMILIES, QUICK, make, tokens


def stack():
    return nn.Sequential(block(), nn.BatchNorm1d(6), nn.Dropout(), block(), block(), linear())


def example():
    x, y = data(12)
    return Batch(x, target=y)


def test_building_leaves_all_as_it_was_and_says_what_it_chose():
    @on_ranks(2)
    def _(rank):
        model, batch, said = stack(), example(), []
        model[2].eval()
        before, state = copy.deepcopy(model), torch.get_rng_state()
        pipeline = Pipeline(model, batch, loss_fn=mse, **QUICK | {"progress": said.append})
        assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
        assert torch.equal(torch.get_rng_state(), state)
        assert all(weight.grad is None for weight in model.parameters())
        assert_close(pipeline.evaluate(batch).loss, mse(before.eval()(*batch.args), batch.target))
        assert [each.training for each in model] == [True, True, False, True, True, True]

        assert re.search(r"predicted step is .* ms, and the peak memory .*B", str(pipeline))
        assert said[-1:] == ([str(pipeline)] if rank == 0 else [])
        own = dict(pipeline.named_parameters())
        assert own and all(model.get_parameter(name) is each for name, each in own.items())
        pipeline.step(batch)
        assert {n for n, w in model.named_parameters() if not w.is_meta} == own.keys()
        with pytest.raises(ValueError, match="has only one rank's weights"):
            Pipeline(model, batch, loss_fn=mse, **QUICK)


def test_a_choice_is_reused_with_no_search(tmp_path):
    path = tmp_path / "choice.json"

    @on_ranks(2)
    def _(rank):
        first = Pipeline(stack(), example(), loss_fn=mse, **QUICK)
        first.save_choice(path)
        said = []
        again = Pipeline(stack(), example(), loss_fn=mse, choice=path, progress=said.append)
        assert (again.schedule, again.split, str(again)) == (
            first.schedule,
            first.split,
            str(first),
        )
        assert again.layers == first.layers
        assert not any("Searching" in line or "Measuring" in line for line in said)
        again.step(example())
        for model, options, message in (
            (stack()[:4], {}, "the split covers 5 layers, and the model has 3"),
            (stack()[1:], {}, 'for another model: it has "0" for "1"'),
            (stack(), {"memory": "100B"}, "the least that would do is"),
            (stack(), {"microbatches": 2}, "microbatches is 2, and the schedule has 3"),
        ):
            with pytest.raises(ExecutorError, match=message):
                Pipeline(model, example(), loss_fn=mse, choice=path, progress=None, **options)

    assert json.loads(path.read_text())["version"] == 1


def test_bad_options_fail_on_every_rank_and_leave_the_group_open():
    @on_ranks(2)
    def _(rank):
        for options, message in (
            ({"memory": "70"}, "memory needs a unit"),
            ({"microbatches": None}, "give a positive number of microbatches"),
            ({"microbatches": 13}, "too few for 13 microbatches"),
            ({"microbatches": 2 + rank}, "the ranks differ: .* 2 microbatches.* 3 microbatches"),
            ({"schedule": "1f1b:p=3,m=3"}, "for 3 ranks, and the pipeline has 2"),
            ({"split": [(0, 1), (2, 5)]}, "should begin at 1"),
            ({"choice": "missing.json" if rank else None}, "missing.json"),
            ({"optimizer": lambda weights: 1 / rank and torch.optim.SGD(weights)}, "by zero"),
            ({"share_loss": False}, "sets share_loss itself"),
        ):
            with pytest.raises(Exception, match=message):
                Pipeline(stack(), example(), loss_fn=mse, **QUICK | options)
        dist.barrier()


def least_named(error):
    number, unit = re.search(r"would do is (\S+) (\w+)", str(error)).groups()
    return float(number) * {"B": 1, "MB": 1e6}[unit]


@pytest.mark.parametrize(
    ("schedule", "shard"), [(None, None), ("zb-v", None), (None, False), (None, True)]
)
def test_the_least_memory_that_is_named_does_and_is_kept_to(schedule, shard):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 6, "head_dim": 32}

    @on_ranks(2 if shard is None else 4)
    def _(rank):
        torch.set_default_dtype(torch.float32)
        with torch.device("meta"):
            model = make("CausalLM", "llama", **DECODER | sizes, tie_word_embeddings=True)
        batch, options = tokens(96), QUICK | {"schedule": schedule, "seconds": 0.3}
        if shard is not None:
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
            options |= {"mesh": mesh, "shard": shard}
        with pytest.raises(ExecutorError, match="least that would do") as refusal:
            Pipeline(model, batch, memory="1MB", **options)
        assert refusal.value.code == "RESOURCE_EXHAUSTED"
        least = least_named(refusal.value)
        # The search for the smallest split breaks its ties by measured times.
        for share in 1 if schedule else 1.03, 1.4:
            with MemoryMeter() as meter:
                limit = f"{least * share:.0f}B"
                pipeline = Pipeline(copy.deepcopy(model), batch, memory=limit, **options)
                optimizer = torch.optim.AdamW(pipeline.parameters())
                for _ in range(3):
                    pipeline.step(batch, max_grad_norm=1)
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=False)
            print(
                f"{schedule} {shard} {share} rank {rank}: {meter.peak / least / share:.3f}",
                flush=True,
            )
            assert meter.peak <= least * share
            assert share > 1.1 or any(each.recompute for each in pipeline.split)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda o, t: 1 - nn.functional.cosine_similarity(o, t).mean(),
        lambda o, t: (t.abs() * o.log_softmax(-1)).mean(),
        lambda o, t: mse(o, t) + 0.1 * o.logsumexp(-1).square().mean(),
    ],
)
def test_the_least_memory_has_room_for_trials_of_the_loss(loss_fn):
    @on_ranks(2)
    def _(rank):
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1024))
        batch = Batch(torch.randn(768, 8), target=torch.randn(768, 1024))
        least = {}
        for reduction in "mean", None:
            options = QUICK | {"loss_fn": loss_fn, "schedule": "1f1b", "reduction": reduction}
            with pytest.raises(ExecutorError, match="least that would do") as refusal:
                Pipeline(model, batch, memory="1MB", **options)
            least[reduction] = least_named(refusal.value)
        with MemoryMeter() as meter:
            batch = Batch(torch.randn(768, 8), target=torch.randn(768, 1024))
            pipeline = Pipeline(model, batch, memory=f"{least[None]:.0f}B", **options)
            for _ in range(2):
                pipeline.step(batch)
        print(rank, meter.peak / least[None], meter.peak / least["mean"], flush=True)
        assert meter.peak <= least[None]
        assert rank == 0 or meter.peak > max(least["mean"], 0.7 * least[None])


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize(("name", "schedule"), [("gpt2", "1f1b"), ("gpt2", "zb-v"), ("t5", None)])
def test_replicas_with_accumulation_and_clipping(name, schedule, shard):
    make_model, batch_of = FAMILIES[name]

    @on_ranks(4)
    def _(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
        model = make_model().eval()
        reference = copy.deepcopy(model)
        options = QUICK | {"mesh": mesh, "shard": shard, "schedule": schedule}
        pipeline = Pipeline(model, batch_of(9), **options)
        assert shard == any(hasattr(each, "full_tensor") for each in pipeline.parameters())
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (pipeline, reference)]
        for _ in range(2):
            for last in False, True:
                parts = [batch_of(9), batch_of(9)]
                batch = {key: torch.cat([each[key] for each in parts]) for key in parts[0]}
                (wanted := reference(**batch).loss).div(2).backward()
                clip = {"max_grad_norm": 0.1} if last else {}
                result = pipeline.step(parts[rank // 2], weight=0.5, reduce_gradients=last, **clip)
                assert result.loss.item() == pytest.approx(wanted.item(), rel=1e-5)
            norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
            assert result.grad_norm.item() == pytest.approx(norm.item(), rel=1e-4)
            assert_close_gradients(pipeline, reference, rtol=1e-4, atol=1e-7)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        loss = pipeline.evaluate(parts[rank // 2]).loss
        assert loss.item() == pytest.approx(reference(**batch).loss.item(), rel=1e-5)


@pytest.mark.parametrize("shard", [False, True])
def test_metrics_are_of_all_replicas(shard):
    def loss(output, labels):
        counted = labels >= 0
        hits = (output.argmax(1) == labels).sum()
        metrics = {"accuracy": hits / counted.sum(), "labels": counted.sum(), "top": output.mean()}
        return {"loss": nn.functional.cross_entropy(output, labels), **metrics}

    @on_ranks(4)
    def _(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(4)))
        x, labels = torch.randn(40, 3), torch.randint(3, (40,))
        labels[:24:3] = -100
        wanted, own = loss(model(x), labels), [slice(24), slice(24, None)][rank // 2]
        batch = Batch(x[own], target=labels[own])
        options = QUICK | {"mesh": mesh, "shard": shard, "loss_fn": loss}
        pipeline = Pipeline(model, Batch(x[:24], target=labels[:24]), **options)
        for call in pipeline.evaluate, pipeline.step, pipeline.evaluate:
            result = call(batch)
            found = result.metrics | {"loss": result.loss}
            assert_close(found, wanted, check_dtype=False)
            assert result.count == 32


def test_autocast():
    @on_ranks(2)
    def _(rank):
        torch.set_default_dtype(torch.float32)
        model, batch = FAMILIES["t5"][0]().eval(), FAMILIES["t5"][1](9)
        reference = copy.deepcopy(model)
        pipeline = Pipeline(model, batch, autocast=torch.bfloat16, **QUICK)
        with torch.autocast("cpu", torch.bfloat16):
            wanted = reference(**batch).loss
        wanted.backward()
        result = pipeline.step(batch, return_outputs=True)
        assert all(each.logits.dtype == torch.bfloat16 for each in result.outputs)
        assert result.loss.item() == pytest.approx(wanted.item(), rel=1e-2)
        assert_close_gradients(pipeline, reference, rtol=0.1, atol=0.03)


class Featured(nn.Module):
    """Every stage works out its random features, and each block has a table of its own."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(linear() for _ in range(4))
        self.register_buffer("rates", data(1)[0], persistent=False)
        self.phase, self.offsets = data(1)[0], [data(1)[0] for _ in self.blocks]
        for each in self.blocks:
            each.gain = data(1)[0]
            each.register_forward_hook(lambda own, _, output: own.gain * output)

    def forward(self, x):
        features = (x * self.rates + self.phase).sin()
        for each, offset in zip(self.blocks, self.offsets, strict=True):
            x = each(x + features + offset)
        return x


def test_ranks_that_were_seeded_apart_get_the_same_tables():
    @on_ranks(4)
    def _(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
        model, (x, y) = Featured(), data(16)
        reference = copy.deepcopy(model)
        # The second stage's own tables are those of its rank on the first replica.
        own = [each.gain for each in model.blocks[2 * (rank == 1) : 2 + 2 * (rank == 1)]]
        torch.manual_seed(1 + rank)
        for table in model.rates, model.phase, *model.offsets, *(e.gain for e in model.blocks):
            if rank > 1 or not (any(table is each for each in own) or rank == 0):
                table.normal_()
        batch = Batch(x.chunk(2)[rank // 2], target=y.chunk(2)[rank // 2])
        options = QUICK | {"mesh": mesh, "schedule": "1f1b", "split": [(0, 2), (2, 4)]}
        pipeline = Pipeline(model, batch, loss_fn=mse, **options)
        (wanted := mse(reference(x), y)).backward()
        assert_close(pipeline.step(batch).loss, wanted)
        assert_close_gradients(pipeline, reference)


class Renormed(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.renorm(2, 0, 0.25)
        return super().forward(x)


class Clamped(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


@pytest.mark.parametrize("kind", [Renormed, Clamped])
def test_a_weight_that_its_forward_limits_is_not_sharded(kind):
    @on_ranks(4)
    def _(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
        model, (x, y) = nn.Sequential(linear(), linear(kind), linear(), linear(kind)), data(16)
        reference = copy.deepcopy(model)
        batch = Batch(x.chunk(2)[rank // 2], target=y.chunk(2)[rank // 2])
        pipeline = Pipeline(model, batch, loss_fn=mse, mesh=mesh, shard=True, **QUICK)
        optimizers = [torch.optim.SGD(each.parameters(), lr=1) for each in (pipeline, reference)]
        for _ in range(3):
            (wanted := mse(reference(x), y)).backward()
            assert_close(pipeline.step(batch).loss, wanted)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

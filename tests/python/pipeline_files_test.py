"""A Pipeline's weights: from folders, from nothing, and to checkpoints and back."""

import copy
import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from pipeloom import Batch, ExecutorError, Pipeline
from ranks import block, data, linear, mse, on_ranks, whole
from torch import nn
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from whole_models import FAMILIES, QUICK, make, peft, transformers

from docs import manual


def in_one_process(body):
    on_ranks(1)(lambda rank: body())


@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral", "t5", "vit", "resnet"])
def test_a_folder_is_loaded_in_parts_and_written_whole(name, tmp_path):
    make_model, batch_of = FAMILIES[name]
    in_one_process(lambda: make_model().float().save_pretrained(tmp_path, max_shard_size="8KB"))

    @on_ranks(2)
    def _(rank):
        torch.set_default_dtype(torch.float32)
        batch = batch_of(9)
        pipeline = Pipeline(tmp_path, batch, **QUICK)
        load = type(pipeline.model).from_pretrained
        reference, own = load(tmp_path), dict(pipeline.named_parameters())
        assert_close(own, {key: reference.get_parameter(key) for key in own}, rtol=0, atol=0)
        assert {k for k, each in pipeline.model.named_parameters() if not each.is_meta} == {*own}
        if name != "mixtral":
            assert pipeline.evaluate(batch).loss.item() == pytest.approx(
                reference(**batch).loss.item(), rel=1e-5
            )
        pipeline.train().step(batch)
        torch.optim.SGD(pipeline.parameters(), lr=0.1).step()
        dist.barrier()
        pipeline.save_pretrained(tmp_path)
        saved, report = load(tmp_path, output_loading_info=True)
        assert not any(report.values())
        own |= dict(pipeline.named_buffers())
        assert_close(own, {key: saved.state_dict()[key] for key in own}, rtol=0, atol=0)

    assert {path.name for path in tmp_path.glob("[.m]*")} == {"model.safetensors"}


def test_a_folder_is_read_whole_or_refused(tmp_path):
    """XLNet's constructor ignores the meta device."""
    sizes = {"vocab_size": 48, "d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 8}

    @in_one_process
    def _():
        make("SequenceClassification", "xlnet", **sizes).float().save_pretrained(tmp_path / "xlnet")
        model = FAMILIES["llama"][0]()
        model.config.tie_word_embeddings = True
        model.save_pretrained(tmp_path / "llama")

    @on_ranks(2)
    def _(rank):
        torch.set_default_dtype(torch.float32)
        auto, batch = transformers.AutoModelForSequenceClassification, FAMILIES["llama"][1](9)
        reference = auto.from_pretrained(tmp_path / "xlnet")
        with torch.device("meta"):
            hollow = auto.from_config(reference.config)
        for model in tmp_path / "xlnet", hollow:
            pipeline = Pipeline(model, batch | {"labels": torch.arange(6) % 2}, **QUICK)
            for name, weight in pipeline.named_parameters():
                assert torch.equal(weight, reference.get_parameter(name)), name
        with pytest.raises(ExecutorError, match="set tie_word_embeddings to false"):
            Pipeline(tmp_path / "llama", batch, **QUICK)


def test_an_adapter_on_a_model_that_no_rank_holds(tmp_path):
    make_model, batch_of = FAMILIES["llama"]
    in_one_process(lambda: make_model().save_pretrained(tmp_path / "base"))

    @on_ranks(2)
    def _(rank):
        auto, batch = transformers.AutoModelForCausalLM, batch_of(9)
        with torch.device("meta"):
            model = auto.from_config(transformers.AutoConfig.from_pretrained(tmp_path / "base"))
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
        )
        pipeline = Pipeline(model, batch, **QUICK)
        base = auto.from_pretrained(tmp_path / "base")
        assert pipeline.step(batch).loss.item() == pytest.approx(base(**batch).loss.item())
        torch.optim.Adam(pipeline.parameters(), lr=0.1).step()
        pipeline.save_pretrained(tmp_path / "adapter")
        before, after = base(**batch).loss.item(), pipeline.evaluate(batch).loss.item()
        tuned = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
        assert before != pytest.approx(after) == tuned(**batch).loss.item()


def test_a_model_on_the_meta_device_starts_alike_on_any_split():
    @on_ranks(2)
    def _(rank):
        make_model, batch_of = FAMILIES["gpt2"]
        batch, usual, losses = batch_of(9), make_model(), []
        for stop in 1, 4:
            with torch.device("meta"):
                model = make_model()
            pipeline = Pipeline(model, batch, split=[(0, stop), (stop, 6)], **QUICK)
            losses.append(pipeline.evaluate(batch).loss.item())
            for name, weight in pipeline.named_parameters():
                assert_close(weight.std(), usual.get_parameter(name).std(), rtol=0.25, atol=0)
        assert losses[0] == pytest.approx(losses[1])

        with torch.device("meta"):
            model = nn.Sequential(block(), block())
            model[1].register_buffer("table", torch.arange(6))
        x, y = data(6)
        with pytest.raises(ExecutorError, match="table is on the meta device, and nothing gives"):
            Pipeline(model, Batch(x, target=y), loss_fn=mse, **QUICK)


def train(folder, steps, saves=(), **options):
    """With dropout, a schedule of rates, and a frozen weight. Returns the losses by step."""
    make_model, batch_of = FAMILIES["gpt2"]
    model, batches = make_model(), [batch_of(9 - step % 3) for step in range(6)]
    model.transformer.wpe.requires_grad_(False)
    pipeline = Pipeline(model, batches[0], **QUICK | options)
    groups = [[each for each in pipeline.parameters() if each.dim() == n] for n in (1, 2)]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "lr": 0.05}])
    extra = pipeline.load(folder, optimizer, missing_ok=True)
    assert extra == ({"at": pipeline.step_count} if pipeline.step_count else None)
    losses = {}
    for step in range(pipeline.step_count, steps):
        losses[step] = pipeline.step(batches[step], max_grad_norm=1).loss.item()
        optimizer.step()
        optimizer.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] *= 0.8
        if step + 1 in saves:
            pipeline.save(folder, optimizer, {"at": step + 1})
    return losses, pipeline


def test_a_run_resumes_on_other_ranks_after_a_kill_in_a_save(tmp_path):
    folder, unbroken = tmp_path / "saved", multiprocessing.get_context("fork").Array("d", 6)

    @on_ranks(1)
    def _(rank):
        unbroken[:] = list(train(tmp_path / "none", 6)[0].values())

    with pytest.raises((EOFError, AssertionError)):

        @on_ranks(2)
        def _(rank):
            replace = os.replace

            def dying(source, target):
                if Path(target) == folder / ".metadata" and Path(target).exists():
                    os.kill(os.getpid(), signal.SIGKILL)
                replace(source, target)

            os.replace = dying
            train(folder, 6, saves=(2, 3), schedule="zb-v")

    assert len(list(folder.glob("data-*"))) == 2

    @on_ranks(3)
    def _(rank):
        torch.manual_seed(0)
        losses = train(folder, 6, saves=(5,), seed=77)[0]
        assert losses == pytest.approx({step: unbroken[step] for step in range(2, 6)}, rel=1e-6)

    assert len(list(folder.glob("data-*"))) == 1
    assert (
        "model.transformer.wte.weight"
        in FileSystemReader(folder).read_metadata().state_dict_metadata
    )


def test_a_checkpoint_passes_between_sharded_and_replicated_weights(tmp_path):
    @on_ranks(4)
    def _(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
        runs = []
        for folder, steps, shard in ("none", 6, False), *(("saved", n, n != 4) for n in (2, 4, 6)):
            torch.manual_seed(0)
            saves = [steps] if folder == "saved" else []
            losses, pipeline = train(tmp_path / folder, steps, saves, mesh=mesh, shard=shard)
            runs.append(losses)
        assert runs[1] | runs[2] | runs[3] == pytest.approx(runs[0], rel=1e-6)
        pipeline.save_pretrained(tmp_path / "out")
        saved = type(pipeline.model).from_pretrained(tmp_path / "out")
        for name, weight in pipeline.named_parameters():
            assert torch.equal(whole(weight), saved.get_parameter(name))


class Remembering(torch.optim.Optimizer):
    """It goes by its last two gradients."""

    def __init__(self, weights):
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            past = self.state[weight].setdefault("past", {"gradients": [], "steps": 0})
            past["gradients"] = [*past["gradients"][-1:], weight.grad.clone()]
            past["steps"] += 1
            weight.sub_(sum(past["gradients"][1:], past["gradients"][0]) / (9 + past["steps"]))


class Wrapping(torch.optim.Optimizer):
    """As with a Lookahead, the state is its inner optimiser's."""

    def __init__(self, weights):
        self.inner = torch.optim.Adam(weights, lr=0.05)
        self.param_groups, self.defaults, self.state = self.inner.param_groups, {}, {}
        for name in "step", "zero_grad", "state_dict", "load_state_dict":
            setattr(self, name, getattr(self.inner, name))


class Gained(nn.Linear):
    gain = 1.0

    def forward(self, x):
        return self.gain * super().forward(x)

    def get_extra_state(self):
        return {"gain": self.gain}

    def set_extra_state(self, state):
        self.gain = state["gain"]


@pytest.mark.parametrize("kind", [Remembering, Wrapping])
@pytest.mark.parametrize("shard", [False, True])
def test_a_checkpoint_holds_all_that_state_dicts_do(tmp_path, shard, kind):
    @on_ranks(4)
    def _(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
        x, y = (each.chunk(2)[rank % 2] for each in data(16))

        def start():
            model = nn.Sequential(*(linear(Gained) for _ in range(4)))
            options = QUICK | {"mesh": mesh, "shard": shard, "loss_fn": mse}
            pipeline = Pipeline(model, Batch(x, target=y), **options)
            return pipeline, kind(list(pipeline.parameters()))

        def go_on(pipeline, optimizer):
            for _ in range(3):
                loss = pipeline.step(Batch(x, target=y)).loss
                optimizer.step()
                optimizer.zero_grad()
            return loss

        first, second = start(), start()
        for place, layer in enumerate(first[0].model):
            layer.gain = 1 + place / 8
        go_on(*first)
        first[0].save(tmp_path, first[1])
        wanted = go_on(*first)
        second[0].load(tmp_path, second[1])
        assert go_on(*second) == pytest.approx(wanted, rel=1e-9)


def test_a_checkpoint_that_does_not_fit_is_refused_and_kept(tmp_path):
    @on_ranks(2)
    def _(rank):
        x, y = data(6)

        def start(count):
            model = nn.Sequential(*(block() for _ in range(count)))
            return Pipeline(model, Batch(x, target=y), loss_fn=mse, **QUICK)

        pipeline = start(3)
        adam = torch.optim.Adam(pipeline.parameters())
        with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
            pipeline.load(tmp_path)
        pipeline.save(tmp_path, adam)
        weights = copy.deepcopy(dict(pipeline.named_parameters()))
        with pytest.raises(Exception, match="give an object's state_dict"):
            pipeline.save(tmp_path, adam, {"a function": len} if rank else None)
        with pytest.raises(ExecutorError, match="not every rank sees this folder"):
            pipeline.save(tmp_path / str(rank))
        with pytest.raises(ExecutorError, match=r"another model: 2.0.bias is \(12,\) there, miss"):
            start(2).load(tmp_path)
        with pytest.raises(ExecutorError, match="the state of Adam, and the optimiser is SGD"):
            pipeline.load(tmp_path, torch.optim.SGD(pipeline.parameters()))
        (other := start(3)).load(tmp_path)
        for name, weight in other.named_parameters():
            assert name not in weights or torch.equal(weight, weights[name])
        dist.barrier()
        os.truncate(next(tmp_path.glob(f"data-*/__{rank}_*")), 100)
        dist.barrier()
        with pytest.raises(ExecutorError, match=str(tmp_path)):
            pipeline.load(tmp_path, adam)


def test_the_readmes_sample():
    @on_ranks(2)
    def _(rank):
        make_model, batch_of = FAMILIES["llama"]
        batch = {k: torch.cat([v, v]) for k, v in batch_of(9).items()}
        reference = copy.deepcopy(model := make_model())
        sample = manual.sample("readme").replace('"70GB"', '"70GB", seconds=0.05')
        names = {"model": model, "example": batch, "loader": [batch], "torch": torch}
        exec("import pipeloom\n" + sample, names)
        assert names["loss"].item() == pytest.approx(reference(**batch).loss.item())


def test_each_rank_gets_its_own_extra_back_and_other_ranks_get_all_or_a_refusal(tmp_path):
    def build():
        x, y = torch.randn(2, 6, 4)
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        return Pipeline(model, Batch(x, target=y), loss_fn=nn.MSELoss(), schedule="1f1b", **QUICK)

    def by_name(*ranks):
        return {"averages": {f"of {rank}": torch.ones(2) * rank for rank in ranks}, "at": ranks[0]}

    @on_ranks(2)
    def _(rank):
        pipeline = build()
        for name, extra in ("named", by_name(rank)), ("clash", {"head": torch.ones(2) * rank}):
            pipeline.save(tmp_path / name, extra=extra)
            assert_close(pipeline.load(tmp_path / name), extra)
        pipeline.save(tmp_path / "first", extra=None if rank else 7)
        assert pipeline.load(tmp_path / "first") == 7

    @on_ranks(3)
    def _(rank):
        pipeline = build()
        assert_close(pipeline.load(tmp_path / "named"), by_name(0, 1))
        with pytest.raises(ValueError, match=r"extra\['head'\] differs between the ranks"):
            pipeline.load(tmp_path / "clash")
        assert_close(pipeline.load(tmp_path / "clash", first_extra=True), {"head": torch.zeros(2)})

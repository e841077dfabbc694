"""Runs those Python samples of the manual that need ranks or variables set up for them."""

import copy
import json

import pipeloom
import torch
from ranks import WIDTH, assert_same_gradients, chain, data, linear, mse, on_ranks, twins
from torch.distributed.pipelining import PipelineStage
from torch.testing import assert_close

from docs import manual

SCHEDULES = manual.sample("schedules")
GENERATOR = manual.sample("generator")
LIVE = manual.sample("live-schedule")
TO_TORCH = manual.sample("to-torch")
HOOKS = manual.sample("hooks")


def run(sample, **names):
    exec(compile(sample, "a sample of docs/python.md", "exec"), names)
    return names


def test_schedules_and_pytorchs_runtime(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tuned = run(SCHEDULES)["tuned"]
    assert pipeloom.load("tuned.csv").rows == tuned.schedule.rows

    @on_ranks(tuned.schedule.num_ranks)
    def _(rank):
        parts, reference = twins(tuned.schedule.num_stages)
        mine = tuned.schedule.stages_of(rank)
        stages = [PipelineStage(parts[i], i, len(parts), torch.device("cpu")) for i in mine]
        x, y = data(16)
        mse(chain(reference, x), y).backward()
        run(TO_TORCH, pipeloom=pipeloom, tuned=tuned, stages=stages, loss_fn=mse, x=x, y=y)
        assert_same_gradients(parts, reference, mine)


def test_a_generator_and_a_live_schedule():
    @on_ranks(2)
    def _(rank):
        run(GENERATOR, pipeloom=pipeloom)
        row = pipeloom.load("last-first:p=2,m=2").rows[0]
        assert list(map(str, row)) == ["0F0", "0F1", "0B1", "0B0"]
        parts = twins(4)[0]
        stages = [PipelineStage(parts[i], i, 4, torch.device("cpu")) for i in (rank, rank + 2)]
        live = run(LIVE, pipeloom=pipeloom, torch=torch, stages=stages, loss_fn=mse)["schedule"]
        assert pipeloom.from_torch(live).stages_of(rank) == [rank, rank + 2]


def test_a_profile_is_tuned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    @on_ranks(1)
    def _(rank):
        x, y = data(8)
        given = {"model": twins(4)[0], "batch": pipeloom.Batch(x, target=y), "loss_fn": mse}
        names = run(manual.sample("profile"), pipeloom=pipeloom, torch=torch, **given)
        assert pipeloom.LayerCosts.load("layers.json") == names["layers"]
        held = sum(weight.nbytes for part in given["model"] for weight in part.parameters())
        assert sum(parts["weights"] for parts in names["parts"]) == held


def test_hooks_and_observers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    @on_ranks(2)
    def _(rank):
        executor = pipeloom.Executor("1f1b:p=2,m=2", twins(2)[0][rank], mse)
        x, y = data(4)
        costs = run(HOOKS, executor=executor, batch=pipeloom.Batch(x, target=y))["costs"]
        assert len(costs.forward) == 2 and executor.step_count == 3

    events = json.loads((tmp_path / "run.trace.json").read_text())["traceEvents"]
    assert {"0F0", "1B1"} <= {event["name"] for event in events}


def test_the_changed_import_gives_the_same_gradients():
    @on_ranks(2)
    def _(rank):
        modules = []
        x, y = data(4)
        for line, parts in zip(manual.sample("import").splitlines(), twins(2), strict=True):
            names = run(line[1:])
            modules.append((names["Schedule1F1B"].__module__.partition(".")[0], parts))
            stage = names["PipelineStage"](parts[rank], rank, 2, torch.device("cpu"))
            names["Schedule1F1B"](stage, 2, mse).step(*[x][rank:], target=y)
        (before, theirs), (after, ours) = modules
        assert (before, after) == ("torch", "pipeloom")
        assert_same_gradients(ours, theirs, [rank])


def test_a_balance_loss_and_a_metric():
    @on_ranks(2)
    def _(rank):
        router = run(manual.sample("balance"), pipeloom=pipeloom, torch=torch)["Router"]
        parts, reference = twins(2, lambda: linear(router))
        x, y = data(10)
        hidden, balance, top = x, 0, 0
        for part in reference:
            scores = torch.nn.Linear.forward(part, hidden).softmax(-1)
            balance, top = balance + scores.square().sum(-1).mean(), top + scores.amax(-1).mean()
            hidden = hidden * scores
        (mse(hidden, y) + 0.01 * balance).backward()
        executor = pipeloom.Executor("1f1b:p=2,m=4", parts[rank], mse, share_loss=True)
        assert_close(executor.step(pipeloom.Batch(x, target=y)).metrics, {"top score": top})
        assert_same_gradients(parts, reference, [rank])


def test_accumulation_with_clipping_and_mixed_precision():
    @on_ranks(2)
    def _(rank):
        torch.set_default_dtype(torch.float32)
        parts, reference = twins(2)
        before = copy.deepcopy(parts[rank])
        loss = torch.nn.CrossEntropyLoss()
        x, labels = 30 * data(3, 24)[0], torch.randint(WIDTH, (3, 24))
        labels[:, :5] = -100
        # The second update overflows, and is skipped.
        x[1, -1] = 1e6
        optimizer = torch.optim.SGD(torch.nn.ModuleList(reference).parameters(), lr=0.1)
        for index in 0, 2:
            loss(chain(reference, x[index]), labels[index]).backward()
            assert torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1) > 0.1
            optimizer.step()
            optimizer.zero_grad()
        loader = [
            [pipeloom.Batch(a, target=b) for a, b in zip(xs.split(8), ys.split(8), strict=True)]
            for xs, ys in zip(x, labels, strict=True)
        ]
        sample = manual.sample("accumulate").replace("(device.type)", "(device.type, 256.0)")
        scaler = run(
            sample.replace("max_grad_norm=1.0", "max_grad_norm=0.1"),
            torch=torch,
            device=torch.device("cpu"),
            loader=loader,
            executor=pipeloom.Executor("1f1b:p=2,m=4", parts[rank], loss),
            optimizer=torch.optim.SGD(parts[rank].parameters(), lr=0.1),
        )["scaler"]
        assert scaler.get_scale() == 128
        start, ours, wanted = (
            torch.nn.utils.parameters_to_vector(each.parameters())
            for each in (before, parts[rank], reference[rank])
        )
        assert (ours - wanted).norm() < 0.03 * (wanted - start).norm()

"""What only a real GPU shows: its fused kernels, its rounding, its allocator and its faults."""

import contextlib
import copy
import gc
import os
import re
import signal
import threading

import pipeloom
import pytest
import torch
from pipeloom import Batch, Executor, ExecutorError, Pipeline, Stage
from ranks import GPUS, chain, device, on_ranks, transport
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.skipif(GPUS == 0, reason="there is no GPU")
both_transports = pytest.mark.parametrize("on", ["cuda-c10d", "cuda-nccl"])

WIDTH = 1024
SHORT = {"bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = ["fp32", "tf32", *SHORT, "autocast bf16", "autocast fp16"]
SPLIT = pipeloom.Schedule(["0F0 1F0 0F1 1F1 1I0 0I0 1I1 0B1 1W0 0W0 1W1"])
OFFLOADED = pipeloom.Schedule(
    ["0F0 0OFFLOAD0 1F0 1OFFLOAD0 0F1 1F1 1B1 0B1 1RELOAD0 1I0 0RELOAD0 0B0 1W0"]
)


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.dropout = nn.RMSNorm(WIDTH), dropout
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        hidden = [nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Dropout(dropout)]
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), *hidden, nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, None, self.dropout, True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Around(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


def recurrent(kind, **options):
    return Around(kind(WIDTH, WIDTH, 2, **options), lambda inner, x: inner(x)[0])


def convolutions():
    layers = [nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.GroupNorm(4, WIDTH), nn.SiLU()]
    return Around(nn.Sequential(*layers), lambda inner, x: inner(x.mT).mT)


def linear(call):
    return Around(nn.Linear(WIDTH, WIDTH), call)


ROW_BY_ROW = {
    "attention": Block,
    "lstm": lambda: recurrent(nn.LSTM, batch_first=True),
    "gru": lambda: recurrent(nn.GRU, batch_first=True),
    "lstm cell": lambda: Around(
        nn.LSTMCell(WIDTH, WIDTH), lambda cell, x: x + cell(x[:, 1], cell(x[:, 0]))[0][:, None]
    ),
    "convolution": convolutions,
}
ACROSS_ROWS = {
    "attention": lambda: Around(Block(), lambda block, x: block(x.transpose(0, 1)).transpose(0, 1)),
    "lstm": lambda: recurrent(nn.LSTM),
    "centring": lambda: linear(lambda inner, x: inner(x - x.mean(0))),
    "by their number": lambda: linear(lambda inner, x: inner(x) / len(x)),
}


@contextlib.contextmanager
def precision(name):
    """Gives the type of the weights and the data."""
    torch.set_float32_matmul_precision("high" if name == "tf32" else "highest")
    cast = SHORT.get(name.removeprefix("autocast "))
    with torch.autocast("cuda", cast, enabled=name.startswith("autocast")):
        yield SHORT.get(name, torch.float32)


def mse(output, target):
    return functional.mse_loss(output.float(), target.float())


def entropy(output, labels):
    return functional.cross_entropy(output.flatten(0, 1), labels.flatten())


def pair(rows, length, dtype):
    return torch.randn(2, rows, length, WIDTH, device=device(), dtype=dtype)


def largest_difference(parts, reference):
    """Of a weight's gradient, as a share of its norm."""
    weights = zip(*(nn.ModuleList(each).parameters() for each in (parts, reference)), strict=True)
    gradients = ((ours.grad.double(), theirs.grad.double()) for ours, theirs in weights)
    return torch.stack([(a - b).norm() / b.norm() for a, b in gradients]).max().item()


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_rounding_is_not_taken_for_rows_that_act_on_each_other(name):
    @on_ranks(1, "cuda")
    def _(rank):
        for each in PRECISIONS:
            with precision(each) as dtype:
                parts = [ROW_BY_ROW[name]().to(device(), dtype) for _ in range(2)]
                reference, (x, y) = copy.deepcopy(parts), pair(6, 64, dtype)
                with Executor(SPLIT, parts, mse) as executor:
                    executor.step(Batch(x, target=y), loss_scale=1024)
                    executor.evaluate(Batch(x, target=y))
                mse(chain(reference, x), y).mul(1024).backward()
            assert largest_difference(parts, reference) < 0.02, each


@pytest.mark.parametrize("name", ACROSS_ROWS)
def test_rows_that_act_on_each_other_are_refused_in_every_precision(name):
    @on_ranks(1, "cuda")
    def _(rank):
        for each in PRECISIONS:
            with precision(each) as dtype:
                parts = [part.to(device(), dtype) for part in (Block(), ACROSS_ROWS[name]())]
                x, y = pair(6, 64, dtype)
                with pytest.raises(ExecutorError, match=r"stage 1.* may act on each other"):
                    Executor(SPLIT, parts, mse).step(Batch(x, target=y))


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_a_fused_dropout_is_the_same_recomputed_and_offloaded(kernel):
    @on_ranks(1, "cuda")
    def _(rank):
        first = [Block(0.2).to(device(), torch.bfloat16) for _ in range(2)]
        (x, y), runs = pair(4, 256, torch.bfloat16), []
        for schedule, recompute in (SPLIT, False), (SPLIT, True), (OFFLOADED, False):
            runs.append(copy.deepcopy(first))
            stages = [Stage(part, recompute=recompute) for part in runs[-1]]
            with sdpa_kernel(getattr(SDPBackend, kernel)):
                Executor(schedule, stages, mse, seed=3).step(Batch(x, target=y))
            assert largest_difference(runs[-1], runs[0]) < 0.005


def test_a_backward_is_compiled_in_two_halves_by_triton():
    @on_ranks(1, "cuda")
    def _(rank):
        from pipeloom.compiled import backend

        parts = [Block().to(device(), torch.bfloat16) for _ in range(2)]
        reference, (x, y) = copy.deepcopy(parts), pair(4, 256, torch.bfloat16)
        for part in parts:
            part.compile(backend=backend)
        with Executor(SPLIT, parts, mse) as executor:
            executor.step(Batch(x, target=y))
        mse(chain(reference, x), y).backward()
        assert largest_difference(parts, reference) < 0.02


@both_transports
@pytest.mark.parametrize("shapes", ["static", "dynamic"])
def test_a_step_returns_before_the_device_has_begun_it(on, shapes):
    @on_ranks(2, on)
    def _(rank):
        parts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2)).to(device(), torch.float32)
        optimizer = torch.optim.AdamW(parts.parameters(), fused=True)
        x, labels = pair(8, 4, torch.float32)[0], torch.randint(WIDTH, (8, 4), device=device())
        options = {"transport": transport(), "shapes": shapes}
        waited = []
        with Executor("zb-v:p=2,m=4", list(parts), entropy, **options) as executor:
            for step in range(7):
                torch.cuda.synchronize()
                torch.cuda._sleep(1_000_000_000)
                (awake := torch.cuda.Event()).record()
                executor.step(Batch(x, target=labels), max_grad_norm=1)
                optimizer.step()
                optimizer.zero_grad()
                waited += [step] * awake.query()
        # The fourth switches Plans.
        assert waited == [0, 3]


@both_transports
@pytest.mark.parametrize(
    ("fault", "message"),
    [("assertion", "device-side assert"), ("slow kernel", "its device made no progress")],
)
def test_a_kernels_fault_is_an_exception_on_every_rank(on, fault, message):
    def faulty(inner, x):
        if pipeloom.stage_context().step == 2:
            if fault == "assertion":
                x[torch.full([1], 99, device=device())]
            else:
                torch.cuda._sleep(16_000_000_000)
        return inner(x)

    @on_ranks(2, on)
    def _(rank):
        part = (linear(faulty) if rank else nn.Linear(WIDTH, WIDTH)).to(device(), torch.float32)
        x, labels = pair(4, 4, torch.float32)[0], torch.randint(WIDTH, (4, 4), device=device())
        executor = Executor("1f1b:p=2,m=2", part, entropy, transport=transport(), timeout=5)
        with pytest.raises(Exception, match=message + "|rank 1" * (rank == 0)):
            for _ in range(4):
                executor.step(Batch(x, target=labels))
                executor.synchronize()
        executor.close()
        del executor
        gc.collect()


@both_transports
def test_ctrl_c_ends_the_wait_for_a_peer_that_makes_no_executor(on):
    @on_ranks(2, on)
    def _(rank):
        if rank == 1:
            part = nn.Linear(2, 2, device=device())
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                Executor("1f1b:p=2,m=2", part, mse, transport=transport(), first_step_timeout=1e4)


def test_a_profile_counts_no_workspace_as_a_layers():
    @on_ranks(1, "cuda")
    def _(rank):
        layers = [nn.Linear(WIDTH, WIDTH, device=device(), dtype=torch.float32) for _ in range(2)]
        x, y = pair(2, 8, torch.float32)
        profile = pipeloom.profile_layers(layers, Batch(x, target=y), mse)
        assert profile.weights == pytest.approx([4 * WIDTH * (WIDTH + 1)] * 2, rel=0.01)


def test_the_allocators_peak_keeps_to_the_limit():
    @on_ranks(2, "cuda-c10d")
    def _(rank):
        torch.set_default_dtype(torch.bfloat16)
        with torch.device("meta"):
            model = nn.Sequential(*(Block() for _ in range(8)))
        x, y = torch.randn(2, 16, 1024, WIDTH)
        options = {"loss_fn": mse, "microbatches": 8, "seconds": 0.5, "progress": None}
        with pytest.raises(ExecutorError, match="least that would do") as refusal:
            Pipeline(copy.deepcopy(model), Batch(x, target=y), memory="1MB", **options)
        least = 1e6 * float(re.search(r"would do is (\S+) MB", str(refusal.value))[1])
        for share, offload in (1.03, False), (1.1, True), (1.5, False):
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            workspaces, limit = torch.cuda.memory_allocated(), round(share * least)
            options |= {"memory": f"{limit}B", "offload": offload}
            with Pipeline(copy.deepcopy(model), Batch(x, target=y), **options) as pipeline:
                optimizer = torch.optim.AdamW(pipeline.parameters())
                for _ in range(3):
                    pipeline.step(Batch(x, target=y), max_grad_norm=1)
                    optimizer.step()
                    optimizer.zero_grad()
            peak = torch.cuda.max_memory_allocated() - workspaces
            print(f"rank {rank}, {share} of the least: {peak / limit:.3f}\n", end="", flush=True)
            assert 0.8 * limit < peak <= limit
            del pipeline, optimizer


def test_offloading_frees_the_devices_memory():
    rows = {
        False: "0F0 0F1 0F2 0F3 0B3 0B2 0B1 0B0",
        True: "0F0 0OFFLOAD0 0F1 0OFFLOAD1 0F2 0F3 0B3 0RELOAD1 0B2 0RELOAD0 0B1 0B0",
    }

    @on_ranks(1, "cuda")
    def _(rank):
        part, (x, y) = Block().to(device(), torch.bfloat16), pair(32, 1024, torch.bfloat16)
        peaks = {}
        for offload, row in rows.items():
            with Executor(pipeloom.Schedule([row]), part, mse) as executor:
                for _ in range(2):
                    torch.cuda.reset_peak_memory_stats()
                    before = torch.cuda.memory_allocated()
                    executor.step(Batch(x, target=y))
            peaks[offload] = torch.cuda.max_memory_allocated() - before
        print(peaks, flush=True)
        assert peaks[True] < 0.7 * peaks[False]


def test_a_weight_stays_the_same_object_when_a_pipeline_moves_it():
    @on_ranks(1, "cuda")
    def _(rank):
        model = nn.Sequential(Block(), Block()).float()
        optimizer, (x, y) = torch.optim.SGD(model.parameters(), 1), pair(4, 8, torch.float32)
        options = {"loss_fn": mse, "microbatches": 2, "seconds": 0.1, "progress": None}
        with Pipeline(model, Batch(x, target=y), **options) as pipeline:
            before = pipeline.step(Batch(x, target=y)).loss
            optimizer.step()
            assert all(weight.is_cuda for weight in optimizer.param_groups[0]["params"])
            assert pipeline.evaluate(Batch(x, target=y)).loss < before

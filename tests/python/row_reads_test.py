"""What a forward's host reads of its rows, where the first batches happen to be even."""

import pytest
import torch
from pipeloom import Batch, Executor, ExecutorError
from ranks import data, device, everywhere, linear, mse, on_ranks, transport
from torch import nn
from torch.nn.utils import rnn
from torch.testing import assert_close

EVEN, RAGGED = [4] * 8, [4, 4, 3, 3, 3, 2, 2, 1]
CROPS = {
    "the longest": lambda x, n: x[:, : n.max()],
    "a list": lambda x, n: x[:, : max(n.tolist())],
    "the first of sorted rows": lambda x, n: x[:, : n[0]],
    "the columns in use": lambda x, n: x[:, x.ne(0).any(2).any(0)],
    "their number": lambda x, n: x[:, : x.ne(0).any(2).any(0).sum()],
    "packing": lambda x, n: rnn.pad_packed_sequence(
        rnn.pack_padded_sequence(x, n.cpu(), batch_first=True), batch_first=True
    )[0],
}


def batch(lengths):
    n = torch.tensor(lengths, device=device())
    x = data(8, 4)[0] * (torch.arange(4, device=device()) < n[:, None])[..., None]
    return Batch(x, target=data(8)[0], n=n)


def start(rank, crop, pool):
    """The first stage crops, and the third pools."""
    layer = linear()
    stages = [
        lambda x, n: layer(crop(x, n)),
        lambda x, n: layer(x),
        lambda x, n: layer(pool(x)),
    ]
    options = {"device": device(), "transport": transport(), "shapes": "dynamic"}
    return Executor("1f1b:p=3,m=2", stages[rank], mse, check_ties=False, **options)


def refuses_the_first_ragged_step(crop, pool, on="cpu"):
    @on_ranks(3, on)
    def _(rank):
        executor = start(rank, crop, pool)
        for _ in range(3):
            executor.step(batch(EVEN))
        with pytest.raises(ExecutorError, match="takes in padding" if rank == 2 else None):
            executor.step(batch(RAGGED))
            assert rank < 2 or on != "cpu"
            executor.synchronize()
            executor.step(batch(RAGGED))


@pytest.mark.parametrize("name", CROPS)
@pytest.mark.parametrize("pool", [lambda x: x.mean(1), lambda x: x[:, -1]], ids=["mean", "last"])
def test_pooling_over_padding_is_refused_in_the_first_step_that_has_any(name, pool):
    refuses_the_first_ragged_step(CROPS[name], pool)


def test_so_is_pooling_up_to_the_shortest_row():
    refuses_the_first_ragged_step(lambda x, n: x[:, : n.min()], lambda x: x.mean(1))


@everywhere
def test_on_streams_too(on):
    refuses_the_first_ragged_step(CROPS["the longest"], lambda x: x.mean(1), on)


@pytest.mark.parametrize("name", CROPS)
def test_cropping_that_does_no_harm_is_allowed(name):
    @on_ranks(1)
    def _(rank):
        layer = linear()
        executor = Executor("gpipe:p=1,m=2", lambda x, n: layer(CROPS[name](x, n).sum(1)), mse)
        for each in map(batch, [EVEN, EVEN, RAGGED, RAGGED]):
            assert_close(executor.step(each).loss, mse(layer(each.args[0].sum(1)), each.target))


@pytest.mark.parametrize("by_layer", [False, True])
def test_the_first_rows_task_for_all_is_refused_once_microbatches_differ_in_it(by_layer):
    @on_ranks(1)
    def _(rank):
        heads, table = nn.ModuleList(linear() for _ in range(5)), data(5)[0]

        def stage(x, n):
            task = n[0].item()
            return heads[task](x.sum(1)) if by_layer else heads[0](x.sum(1)) + table[task]

        executor = Executor("gpipe:p=1,m=2", stage, mse)
        for task in 4, 2, 3:
            executor.step(batch([task] * 8))
        with pytest.raises(ExecutorError, match="reads the first of them alone"):
            executor.step(batch(RAGGED))


def test_each_rows_own_is_allowed():
    @on_ranks(1)
    def _(rank):
        layer, table = linear(), data(5)[0]

        def stage(x, n):
            return layer(x.sum(1)) + torch.stack([table[each.item()] for each in n])

        executor = Executor("gpipe:p=1,m=2", stage, mse)
        for each in map(batch, [EVEN, RAGGED]):
            assert_close(
                executor.step(each).loss, mse(stage(*each.args, **each.kwargs), each.target)
            )

"""Spares a large embedding on the CPU a whole gradient for each microbatch."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import nn

_LARGE = 1 << 20


def large_tables(module: nn.Module) -> list[nn.Embedding]:
    """On an accelerator a whole gradient costs little, and rows would add up in no fixed order."""
    return [
        each
        for each in module.modules()
        if type(each) is nn.Embedding
        and each.weight.is_cpu
        and each.weight.numel() >= _LARGE
        and each.weight.dtype in (torch.float32, torch.float64)
    ]


def _is_plain(table: nn.Embedding) -> bool:
    weight = table.weight
    hooks = weight._backward_hooks or weight._post_accumulate_grad_hooks
    is_special = table.sparse or table.scale_grad_by_freq or hasattr(weight, "main_grad")
    return weight.requires_grad and not (hooks or is_special)


def _make_dense(table: nn.Module, _: object) -> None:
    assert isinstance(table, nn.Embedding)
    if torch.is_grad_enabled() and table.weight.grad is None:
        table.weight.grad = torch.zeros_like(table.weight)


@contextlib.contextmanager
def adding_rows(tables: Iterable[nn.Embedding]) -> Iterator[None]:
    """Their backwards add the rows that were used to a dense `grad`."""
    with contextlib.ExitStack() as stack:
        for table in filter(_is_plain, tables):
            stack.enter_context(table.register_forward_pre_hook(_make_dense))
            stack.callback(setattr, table, "sparse", False)
            table.sparse = True
        yield

"""Drives the DDP and FSDP2 modules inside a stage, so that each reduces once in a step.

Left alone, both reduce at the end of every backward, which for a split one is before the weights
have their gradients. All that leans on their internals is here.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from pipeloom.executor.torch_versions import fsdp_param_groups


class _Touch(torch.autograd.Function):
    """Its backward reaches each weight, and adds nothing to it."""

    @staticmethod
    def forward(ctx: Any, *weights: torch.Tensor) -> torch.Tensor:
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def _check(ddp: DistributedDataParallel) -> None:
    for name, used in {
        "static_graph=True": ddp.static_graph,
        "delay_all_reduce_named_params": bool(ddp._delay_all_reduce_params),
        "the Python reducer": ddp._use_python_reducer,
    }.items():
        if used:
            raise NotImplementedError(
                f"a DistributedDataParallel stage with {name} cannot put off its reduction "
                "until the last microbatch"
            )


def _reduce_now(ddp: DistributedDataParallel) -> None:
    """Runs DDP's own reducer, with its buckets and hooks, on the gradients as they stand."""
    weights = [weight for weight in ddp.module.parameters() if weight.requires_grad]
    with torch.enable_grad():
        root = _Touch.apply(*weights)
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([root] if ddp.find_unused_parameters else [])
        root.backward()
    # This happens once, and broadcasts. A later forward would do it outside the fence.
    ddp._has_rebuilt_buckets |= ddp.reducer._rebuild_buckets()
    ddp.require_forward_param_sync = True


class Wrappers:
    def __init__(self, module: object) -> None:
        modules = list(module.modules()) if isinstance(module, torch.nn.Module) else []
        self._replicated = [each for each in modules if isinstance(each, DistributedDataParallel)]
        for ddp in self._replicated:
            _check(ddp)
        # The module is slow to import, and nothing is sharded without it.
        fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
        self.sharded: list[Any] = [each for each in modules if isinstance(each, fsdp)]
        self._states = list(dict.fromkeys(each._get_fsdp_state() for each in self.sharded))
        self._syncing: list[DistributedDataParallel] = []
        self._gathers: list[Any] = []

    def __bool__(self) -> bool:
        return bool(self._replicated or self.sharded)

    def process_groups(self) -> Iterator[tuple[Any, bool]]:
        """Those that the wrappers use, each with whether it only reduces gradients."""
        for ddp in self._replicated:
            yield ddp.process_group, not (ddp.broadcast_buffers and ddp.modules_buffers)
        for group in self._groups():
            for info in filter(None, (group.mesh_info, group.post_forward_mesh_info)):
                for kind in ("shard", "replicate", "reduce_scatter"):
                    if (found := getattr(info, f"{kind}_process_group", None)) is not None:
                        yield found, False

    def fence(self, after: bool, current: torch.Stream) -> None:
        """Keeps FSDP's collectives, which have streams of their own, inside one action."""
        if after:
            self._finish_gathers()
        for stream in self._streams():
            (current if after else stream).wait_stream(stream if after else current)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        # The trainer's own no_sync() holds too.
        self._syncing = [ddp for ddp in self._replicated if ddp.require_backward_grad_sync]
        with contextlib.ExitStack() as stack:
            for ddp in self._replicated:
                stack.enter_context(ddp.no_sync())
            try:
                yield
            except BaseException:
                # FSDP was stopped before its own waits, and its buffers are about to be freed.
                for stream in self._streams():
                    torch.get_device_module(stream.device).current_stream().wait_stream(stream)
                raise
        self._set_final(True)
        self.reshard()

    def unshard(self) -> None:
        self._gathers += [module.unshard(async_op=True) for module in self.sharded]

    def reshard(self) -> None:
        self._finish_gathers()
        for module in self.sharded:
            module.reshard()

    def before(self, kind: str) -> None:
        self._finish_gathers()
        # Every time, since a loss that runs backwards of its own may change these settings.
        self._set_final(False)
        if kind == "W":
            # A forward since this microbatch's I may have freed the weights, and the hook that
            # would gather them has already fired.
            for module in self.sharded:
                module.unshard()

    def after(self, kind: str) -> None:
        if kind != "W":
            return
        # FSDP moves gradients to `reduce_dtype` after each backward, and did so in I.
        for weight in (weight for group in self._groups() for weight in group.fsdp_params):
            weight.accumulate_unsharded_grad_if_needed()
            weight.to_accumulated_grad_if_needed()

    def start_reduction(self) -> None:
        for ddp in self._syncing:
            _reduce_now(ddp)
        self._set_final(True)
        for group in self._groups():
            group.post_backward()

    def finish_reduction(self) -> None:
        for state in self._states:
            if state._is_root:
                state._root_post_backward_final_callback()

    def _streams(self) -> Iterator[torch.Stream]:
        for context in {id(state._comm_ctx): state._comm_ctx for state in self._states}.values():
            yield from (each for each in vars(context).values() if isinstance(each, torch.Stream))

    def _groups(self) -> list[Any]:
        return [group for state in self._states for group in fsdp_param_groups(state)]

    def _finish_gathers(self) -> None:
        for gather in self._gathers:
            gather.wait()
        self._gathers.clear()

    def _set_final(self, final: bool) -> None:
        for module in self.sharded:
            module.set_is_last_backward(final)
            module.set_reshard_after_backward(final, recurse=False)
            module.set_requires_gradient_sync(final, recurse=False)

"""Drives the DDP and FSDP2 modules inside a stage, so that each reduces once in a step.

Left alone, both reduce at the end of every backward, which for a split one is before the weights
have their gradients. All that leans on their internals is here and in stand_ins.py.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from pipeloom.executor import rebinding
from pipeloom.executor.groups import GroupUse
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


def _refuse_other_wrappers(modules: Sequence[torch.nn.Module]) -> None:
    """These reduce in every backward, and have no way to be told when."""
    for home, name, called in (
        ("torch.distributed._composable.replicate", "DDP", "replicate()"),
        ("torch.distributed.fsdp", "FullyShardedDataParallel", "FullyShardedDataParallel"),
    ):
        if any(isinstance(each, getattr(sys.modules.get(home), name, ())) for each in modules):
            raise NotImplementedError(
                f"a stage under {called} cannot put off its reduction until the last microbatch; "
                "use DistributedDataParallel, fully_shard or the option data_parallel"
            )


class _Absences:
    """Which weights no replica has used. A wrapper reduces zeros for them, so that its
    collectives are the same everywhere, and an optimiser would then move them."""

    def __init__(
        self, weights: Sequence[tuple[torch.Tensor, bool]], groups: Sequence[Any], device: Any
    ) -> None:
        """Each weight comes with whether it has any gradient here."""
        self._missing = {i: weight for i, (weight, has) in enumerate(weights) if not has}
        self._present = torch.ones(len(weights), dtype=torch.int32, device=device)
        for index in self._missing:
            self._present[index].zero_()
        for group in groups:
            if group.size() > 1:
                torch.distributed.all_reduce(self._present, group=group)

    def drop_gradients(self) -> None:
        present = self._present.tolist() if self._missing else []
        for index, weight in self._missing.items():
            if not present[index]:
                weight.grad = None


def _averaged_by(ddp: DistributedDataParallel) -> list[torch.Tensor]:
    named = ddp.module.named_parameters()
    return [weight for name, weight in named if name not in ddp.parameters_to_ignore]


def _groups_of(info: Any, *kinds: str) -> list[Any]:
    found = (getattr(info, f"{kind}_process_group", None) for kind in kinds)
    return [each for each in found if each is not None]


def _sparse_in(ddp: DistributedDataParallel) -> set[int]:
    kinds = torch.nn.Embedding, torch.nn.EmbeddingBag
    return {id(each.weight) for each in ddp.modules() if isinstance(each, kinds) and each.sparse}


def _in_buckets(ddp: DistributedDataParallel) -> set[int]:
    """Which weights needed a gradient when it was made. With a sparse one it cannot be asked."""
    buckets = [] if _sparse_in(ddp) else ddp.reducer._get_zeros_like_grad_buckets()
    return {id(weight) for bucket in buckets for weight in bucket.parameters()}


def _average_without_buckets(ddp: DistributedDataParallel, weights: Sequence[torch.Tensor]) -> None:
    group, sparse = ddp.process_group, _sparse_in(ddp)
    for weight in weights:
        if weight.grad is None:
            zeros = torch.zeros_like(weight, dtype=getattr(weight, "grad_dtype", None))
            weight.grad = zeros.to_sparse(1) if id(weight) in sparse else zeros
        torch.distributed.all_reduce(weight.grad.div_(group.size()), group=group)


def _run_reducer(ddp: DistributedDataParallel, weights: Sequence[torch.Tensor]) -> None:
    with torch.enable_grad(), contextlib.ExitStack() as stack:
        # They have seen each gradient, and would be called with None.
        for hooks in filter(None, (weight._backward_hooks for weight in weights)):
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        root = _Touch.apply(*weights)
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([root] if ddp.find_unused_parameters else [])
        root.backward()
    # This happens once, and broadcasts. A later forward would do it outside the fence.
    ddp._has_rebuilt_buckets |= ddp.reducer._rebuild_buckets()


def _reduce_now(ddp: DistributedDataParallel, in_buckets: set[int]) -> None:
    """Runs DDP's own reducer, with its buckets and hooks, on the gradients as they stand.

    That serves only while just the weights `in_buckets` need a gradient.
    """
    weights = [weight for weight in _averaged_by(ddp) if weight.requires_grad]
    if not weights:
        return
    if any(weight._post_accumulate_grad_hooks and weight.grad is None for weight in weights):
        raise NotImplementedError(
            "a hook has taken a gradient that DistributedDataParallel was to average; use the "
            "options data_parallel and gradient_of in place of the wrapper"
        )
    absences = _Absences(
        [(weight, weight.grad is not None) for weight in weights],
        [ddp.process_group],
        weights[0].device,
    )
    if set(map(id, weights)) == in_buckets:
        _run_reducer(ddp, weights)
    else:
        _average_without_buckets(ddp, weights)
    absences.drop_gradients()
    ddp.require_forward_param_sync = True


class Wrappers:
    def __init__(self, *roots: object, check: bool = True) -> None:
        self.roots = [each for each in roots if isinstance(each, torch.nn.Module)]
        modules = list(dict.fromkeys(each for root in self.roots for each in root.modules()))
        self._replicated = [each for each in modules if isinstance(each, DistributedDataParallel)]
        if check:
            _refuse_other_wrappers(modules)
            for ddp in self._replicated:
                _check(ddp)
        # The module is slow to import, and nothing is sharded without it.
        fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
        self.sharded: list[Any] = [each for each in modules if isinstance(each, fsdp)]
        self.states = list(dict.fromkeys(each._get_fsdp_state() for each in self.sharded))
        self._syncing: list[DistributedDataParallel] = []
        # Asking takes a copy of the buckets, for which there is room before any gradient is.
        self._in_buckets = {ddp: _in_buckets(ddp) for ddp in self._replicated if check}
        self._gathers: list[Any] = []
        self._absences: list[_Absences] = []

    def __bool__(self) -> bool:
        return bool(self._replicated or self.sharded)

    def modules(self) -> list[torch.nn.Module]:
        return [*self._replicated, *self.sharded]

    def process_groups(self) -> Iterator[GroupUse]:
        for ddp in self._replicated:
            broadcasts = ddp.broadcast_buffers and bool(ddp.modules_buffers)
            yield GroupUse(ddp.process_group, only_reduces=not broadcasts, replicas=True)
        for group in self._groups():
            for each in _groups_of(group.mesh_info, "shard", "replicate"):
                yield GroupUse(each, replicas=True)
            for info in (group.mesh_info, group.post_forward_mesh_info):
                yield from map(GroupUse, _groups_of(info, "shard", "replicate", "reduce_scatter"))

    def weights(self) -> Iterator[torch.Tensor]:
        """Those that the wrappers average."""
        for ddp in self._replicated:
            yield from _averaged_by(ddp)
        yield from self.shards()

    def shards(self) -> list[torch.Tensor]:
        return [each.sharded_param for group in self._groups() for each in group.fsdp_params]

    def gathered(self) -> list[Any]:
        """FSDP's records of the weights that have had an unsharded copy."""
        records = (each for group in self._groups() for each in group.fsdp_params)
        return [each for each in records if hasattr(each, "_unsharded_param")]

    def holds(self, tensor: torch.Tensor) -> bool:
        copies = (each._unsharded_param for each in self.gathered())
        return any(each is tensor for each in (*self.weights(), *copies))

    def divides_its_own_way(self) -> bool:
        """Whether FSDP has been told not to average."""
        return any(group.gradient_divide_factor is not None for group in self._groups())

    def skips_reduction(self) -> bool:
        """Whether the trainer's own no_sync() is on."""
        return any(not ddp.require_backward_grad_sync for ddp in self._replicated)

    def fence(self, after: bool, current: torch.Stream) -> None:
        """Keeps FSDP's collectives, which have streams of their own, inside one action."""
        if after:
            self._finish_gathers()
        for stream in self._streams():
            (current if after else stream).wait_stream(stream if after else current)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        rebinding.refuse_rebound(self.shards())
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
        rebinding.remember(self.shards())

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
        self._widen_gradients()

    def start_reduction(self) -> None:
        for ddp in self._syncing:
            _reduce_now(ddp, self._in_buckets[ddp])
        self._fill_in_gradients()
        self._set_final(True)
        for group in self._groups():
            group.post_backward()

    def finish_reduction(self) -> None:
        for state in self.states:
            if state._is_root:
                state._root_post_backward_final_callback()
        while self._absences:
            self._absences.pop().drop_gradients()

    def _widen_gradients(self) -> None:
        for weight in self.gathered():
            weight.accumulate_unsharded_grad_if_needed()
            weight.to_accumulated_grad_if_needed()

    def _fill_in_gradients(self) -> None:
        """FSDP reduces only those that exist, which may be others on another replica."""
        by_groups: dict[tuple[Any, ...], list[tuple[torch.Tensor, bool]]] = {}
        for group in self._groups():
            over = (group.device, *_groups_of(group.mesh_info, "shard", "replicate"))
            for each in group.fsdp_params:
                copy = getattr(each, "_unsharded_param", None)
                if copy is None or not each.sharded_param.requires_grad:
                    continue
                has = copy.grad is not None or each.unsharded_accumulated_grad is not None
                if not has:
                    copy.grad = torch.zeros_like(copy)
                had = each.sharded_param.grad is not None
                by_groups.setdefault(over, []).append((each.sharded_param, has or had))
        self._widen_gradients()
        self._absences += (_Absences(each, over[1:], over[0]) for over, each in by_groups.items())

    def _streams(self) -> Iterator[torch.Stream]:
        for context in {id(state._comm_ctx): state._comm_ctx for state in self.states}.values():
            yield from (each for each in vars(context).values() if isinstance(each, torch.Stream))

    def _groups(self) -> list[Any]:
        return [group for state in self.states for group in fsdp_param_groups(state)]

    def _finish_gathers(self) -> None:
        for gather in self._gathers:
            gather.wait()
        self._gathers.clear()

    def _set_final(self, final: bool) -> None:
        for module in self.sharded:
            module.set_is_last_backward(final)
            module.set_reshard_after_backward(final, recurse=False)
            module.set_requires_gradient_sync(final, recurse=False)

"""From a schedule's batch to its microbatches, and from their outputs to one."""

import dataclasses
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.pipelining.microbatch import merge_chunks, split_args_kwargs_into_chunks
from torch.utils import _pytree as pytree

from pipeloom.executor import Batch, StepOptions
from pipeloom.executor.splitting import split_batch
from pipeloom.pipelining._overrides import Overridable

if TYPE_CHECKING:
    from pipeloom.pipelining._driver import Driver

Lists = list[Any] | None


@dataclasses.dataclass(slots=True)
class Call:
    """The state of one call, for which PyTorch's methods have no arguments."""

    options: StepOptions = dataclasses.field(default_factory=StepOptions)
    loss_kwarg_mbs: Lists = None
    # The rows of the batch that was split.
    rows: int | None = None
    # Whether that gave fewer microbatches than the schedule has, as an evaluation's may.
    is_short: bool = False
    # The schedule's methods that are overridden, and each stage's.
    overrides: set[str] = dataclasses.field(default_factory=set)
    of_stages: list[set[str]] = dataclasses.field(default_factory=list)
    batches: list[Batch] = dataclasses.field(default_factory=list)
    driver: "Driver | None" = None
    has_begun: bool = False


def _join(*parts: Any) -> Any:
    first = parts[0]
    if not isinstance(first, torch.Tensor):
        return first if all(each is first or each == first for each in parts) else list(parts)
    if type(first) is not torch.Tensor and first.dim() > 0:
        return merge_chunks(list(parts), None)
    if any(each.shape[1:] != first.shape[1:] for each in parts):
        raise ValueError(
            "the microbatches' outputs differ in shape, and cannot be joined; "
            "pass return_outputs=False"
        )
    return torch.cat(parts) if first.dim() > 0 else torch.stack(parts)


class Microbatching(Overridable):
    """A schedule's methods for that, under PyTorch's names."""

    _n_microbatches: int
    _has_backward: bool
    _args_chunk_spec: Any
    _kwargs_chunk_spec: Any
    _output_merge_spec: Any
    _call: Call | None

    def _get_microbatch_inputs(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        target: Any,
        arg_mbs: Lists,
        kwarg_mbs: Lists,
        target_mbs: Lists,
    ) -> tuple[Lists, Lists, Lists]:
        call, count = self._call or Call(), self._n_microbatches
        if arg_mbs is not None or kwarg_mbs is not None or target_mbs is not None:
            whole = ["positional inputs"] * bool(args) + ["target"] * (target is not None)
            if whole or kwargs:
                raise ValueError(
                    f"{', '.join([*whole, *kwargs])} cannot go with inputs that are already "
                    "split; pass all of them in arg_mbs, kwarg_mbs and target_mbs"
                )
            return arg_mbs, kwarg_mbs, target_mbs
        if "_split_inputs" in call.overrides or any(self._chunk_specs(args, kwargs)):
            arg_mbs, kwarg_mbs = self._split_inputs(args, kwargs)
            parts = split_batch((), {}, target, count, at_most=False)[0]
        else:
            parts, call.rows = split_batch(args, kwargs, target, count, not self._has_backward)
            arg_mbs, kwarg_mbs = [part[0] for part in parts], [part[1] for part in parts]
            call.is_short = len(parts) < count
        return arg_mbs, kwarg_mbs, None if target is None else [part[2] for part in parts]

    def _chunk_specs(self, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, Any]:
        return self._args_chunk_spec if args else None, self._kwargs_chunk_spec if kwargs else None

    def _split_inputs(
        self, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> tuple[list[Any], list[Any]]:
        count, specs = self._n_microbatches, self._chunk_specs(args, kwargs)
        if not any(specs):
            parts = split_batch(args, kwargs or {}, None, count, at_most=False)[0]
            return [part[0] for part in parts], [part[1] for part in parts]
        chunks = split_args_kwargs_into_chunks(args, kwargs, count, *specs)
        if len(chunks[0]) < count:
            raise ValueError(
                f"an input has {len(chunks[0])} rows, too few for {count} microbatches"
            )
        return chunks

    def _check_inputs(
        self,
        arg_mbs: Lists = None,
        kwarg_mbs: Lists = None,
        target_mbs: Lists = None,
        losses: Lists = None,
    ) -> tuple[list[Any], list[Any]]:
        if losses is not None and not isinstance(losses, list):
            raise TypeError(f"losses must be a list, not a {type(losses).__name__}")
        self._check_list("target_mbs", target_mbs, object, None)
        return (
            self._check_list("arg_mbs", arg_mbs, tuple, ()),
            self._check_list("kwarg_mbs", kwarg_mbs, dict, {}),
        )

    def _check_list(self, name: str, items: Any, kind: type, default: Any) -> list[Any]:
        if items is None:
            return [default] * self._n_microbatches
        if not isinstance(items, list):
            raise TypeError(f"{name} must be a list, not a {type(items).__name__}")
        if len(items) != self._n_microbatches and not (self._call and self._call.is_short):
            raise ValueError(
                f"{name} has {len(items)} entries, for {self._n_microbatches} microbatches"
            )
        for index, item in enumerate(items if kind is not object else ()):
            if not isinstance(item, kind):
                raise TypeError(
                    f"{name}[{index}] must be a {kind.__name__}, not a {type(item).__name__}"
                )
        return items

    def _merge_outputs(self, output_chunks: list[Any]) -> Any:
        """Joins tensors by their rows, stacks scalars, and lists other values that differ."""
        if self._output_merge_spec is None:
            return pytree.tree_map(_join, *output_chunks)
        return merge_chunks(output_chunks, self._output_merge_spec)

"""The class that a trainer uses. docs/pipeline.md is its manual."""

import contextlib
import dataclasses
import functools
import os
import pathlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self, Unpack

import torch
import torch.distributed as dist
from torch import nn

from pipeloom.costs import Costs, LayerCosts, Path
from pipeloom.executor import Batch, Executor, ExecutorOptions, Stage, StepOptions, StepResult
from pipeloom.executor._native import extension
from pipeloom.executor.aftermath import restoring
from pipeloom.executor.boundary import is_dtensor
from pipeloom.executor.losses import LossFunction
from pipeloom.executor.options import check_names, to_bytes, to_seconds
from pipeloom.executor.surroundings import Surroundings
from pipeloom.executor.weighing import known_reduction
from pipeloom.pipeline import batches, choosing, hub, sharding, sources, tables
from pipeloom.pipeline.absent import mark_replaced, release
from pipeloom.pipeline.batches import BatchLike
from pipeloom.pipeline.changes import BatchCheck, WeightCheck
from pipeloom.pipeline.company import Company
from pipeloom.pipeline.cutting import cut_model, in_mode, keeping_attributes
from pipeloom.pipeline.draws import keeping_generators
from pipeloom.pipeline.head import Head
from pipeloom.pipeline.late_weights import check_loss
from pipeloom.pipeline.own_loss import take_own_loss
from pipeloom.pipeline.piece import Piece
from pipeloom.pipeline.rows import check_left_padding
from pipeloom.pipeline.store import Held, Store
from pipeloom.registry import ScheduleLike
from pipeloom.schedule import Schedule
from pipeloom.tuning import LayerRange

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from pipeloom.pipeline.entries import Entries

# Options of the executor that a Pipeline sets itself.
_OURS = {"shapes", "costs", "share_loss", "share_over_wrappers", "data_parallel", "check_ties"}


def _print(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Pipeline:
    """Cuts `model`, measures it, and runs it on the fastest pipeline that fits in `memory`.

    Every rank makes one, and then makes the same calls in the same order. `example` is the largest
    batch. Other options go to the Executor.
    """

    def __init__(
        self,
        model: nn.Module | Path,
        example: BatchLike,
        *,
        microbatches: int | None = None,
        memory: str | None = None,
        optimizer: choosing.MakeOptimizer = torch.optim.AdamW,
        loss_fn: LossFunction | None = None,
        seconds: float = 10,
        schedule: ScheduleLike | None = None,
        split: choosing.Split | None = None,
        choice: Path | None = None,
        offload: bool = False,
        output_pieces: int = 1,
        group: dist.ProcessGroup | None = None,
        mesh: "DeviceMesh | None" = None,
        shard: bool = False,
        device: torch.device | str | int | None = None,
        autocast: torch.dtype | None = None,
        training: bool | None = None,
        dtype: torch.dtype | None = None,
        weights: sources.Weights = None,
        progress: Callable[[str], object] | None = _print,
        **options: Unpack[ExecutorOptions],
    ) -> None:
        check_names(options, ExecutorOptions, "Pipeline")
        if ours := sorted(_OURS & options.keys()):
            raise TypeError(f"a Pipeline sets {', '.join(ours)} itself; for replicas, give a mesh")
        if shard and mesh is None:
            raise ValueError("shard needs a mesh")
        patience = to_seconds("first_step_timeout", options.get("first_step_timeout", 900))
        kind = options.get("transport", "c10d")
        company = self._company = Company(group, mesh, device, model, kind, patience + seconds)
        self.device, self._autocast, self._loss_fn = company.device, autocast, loss_fn
        say = progress if progress and company.leads else lambda text: None
        seed = options.get("seed")
        self._seed = company.together(lambda: torch.initial_seed() if seed is None else seed)[0]
        self._sharded = shard and company.replica_mesh is not None
        fields: dict[str, Any] = {"say": say, "sum_in_float32": options.get("sum_in_float32", True)}
        fields["offload"] = offload
        fields["tries_loss"] = not (
            options.get("reduction") or options.get("count") or known_reduction(loss_fn)
        )
        fields["max_host_memory"] = to_bytes("max_host_memory", options.get("max_host_memory"))
        checks_rows = (
            options.get("check_rows", True) and options.get("reduction") != "microbatch_mean"
        )
        parts: list[Batch] = []
        originals: list[weakref.ref[nn.Parameter]] = []
        own_tables: dict[str, tables.Table] = {}
        self._between_calls = contextlib.ExitStack()
        self._head: Head | None = None

        def prepare() -> None:
            fields.update(
                choosing.given_fields(
                    company, microbatches, memory, seconds, schedule, split, choice
                )
            )
            self.model = sources.open_model(model, dtype)
            own_tables.update(tables.tables_of(self.model))
            originals.extend(map(weakref.ref, self.model.parameters()))
            batch = batches.as_batch(
                example, self.model, self.device, loss_fn is None, output_pieces != 1
            )
            fields["other_bytes"] = batches.bytes_of(batch)
            self._batch_check = BatchCheck(batch, self.model)
            parts.extend(batch.split(extension.microbatches_of(fields)))
            if training is not None:
                self.model.train(training)
            source = sources.source_of(self.model, weights, self._seed, say)
            say(f"Cutting {type(self.model).__name__}.")
            if output_pieces != 1:
                self._head = Head(self.model, output_pieces, self.device)
                failure.callback(self._head.undo)
            store = Store(self.model, self.device, lambda held: source(*self._rows_of(held)))
            trying.enter_context(keeping_attributes(self.model))
            trying.enter_context(restoring(Surroundings([loss_fn], self.model.modules()), ()))
            self._cut = cut_model(
                self.model,
                store,
                [parts[0], parts[-1]],
                loss_fn,
                self._head,
                fields["tries_loss"],
                len(parts) > 1 and checks_rows,
            )
            if self._cut.renorms and company.replicas is not None:
                raise ValueError(
                    "an embedding has max_norm, and each replica would rescale only the rows that "
                    "it looks up; leave that out, and rescale the weight between steps"
                )

        with contextlib.ExitStack() as failure:
            with keeping_generators(self.device), self._casting(), contextlib.ExitStack() as trying:
                company.together(prepare)
                fields["sharded"] = sharding.sharded_layers(self._cut) if self._sharded else []
                microbatch = batches.for_executor(parts[0], None)
                self._choice = choosing.choose(
                    self._cut, company, fields, microbatch, loss_fn, optimizer
                )
            self.schedule = Schedule._wrap(self._choice.schedule())
            self.split = [LayerRange(*each) for each in self._choice.split()]
            tables.align(own_tables, self._users(), company)
            own_tables.clear()
            self._start(options)
            failure.pop_all()
        if self._head is not None:
            self._head.drop_wholes()
            vars(self.model)["_lacks_other_ranks_weights"] = True
        self._check_weights = WeightCheck(self.model)
        mark_replaced(self.model, [each() for each in originals])

    def _users(self) -> dict[nn.Module, list[int]]:
        """The ranks that run each module, in the order of their stages. All run the glue."""
        placement, users = list(self.schedule.placement), dict[nn.Module, list[int]]()
        for rank, stage in zip(placement, self.split, strict=True):
            for layer in self._cut.layers[stage.begin : stage.end]:
                for module in (each for unit in layer.units for each in unit.modules()):
                    users.setdefault(module, []).append(rank)
        return {each: users.get(each, placement) for each in self.model.modules()}

    def _start(self, options: ExecutorOptions) -> None:
        cut, company, own_loss = self._cut, self._company, self._loss_fn is None
        mine = {
            index: range(*self.split[index][:2]) for index in self.schedule.stages_of(company.rank)
        }
        held = {each for own in mine.values() for each in cut.held_by(own.start, own.stop)}
        self._held = [each for each in cut.store.all if each in held]
        self._others = [each for each in cut.store.all if not (each in held or each.is_derived)]
        company.together(functools.partial(cut.store.take, held))
        self._pieces = {index: Piece(cut, own, own_loss) for index, own in mine.items()}
        if self._sharded:
            assert company.replica_mesh is not None
            sharding.shard(cut, list(self._pieces.values()), company.replica_mesh)
            # GradScaler takes the first gradient's mesh for all.
            self._held.sort(key=lambda each: not is_dtensor(each.tensor))
        stages = {
            index: Stage(
                piece,
                tied=piece.tied(),
                recompute=self.split[index].recompute,
                routes={to: () for start, to in self.schedule.skips if start == index},
            )
            for index, piece in self._pieces.items()
        }
        self._labels = cut.labels if own_loss else None
        # No microbatch can give the whole batch's balance loss, which is weighed like the labels.
        is_told = options.get("reduction") or options.get("count")
        self._counts_unasked = self._labels is not None and cut.has_balance_loss and not is_told
        if self._labels and self._counts_unasked:
            options["count"] = functools.partial(batches.count_labels, self._labels)
        # Such a number may count one replica's labels, or all.
        is_unclear = company.replicas is not None and self._batch_check.has_numbers
        options.setdefault("constant_factors", False if is_unclear else cut.constant_factors)
        options.update(
            {
                "shapes": "dynamic",
                "costs": Costs._from_native(self._choice.costs()),
                "share_loss": True,
                "share_over_wrappers": self._sharded,
                "seed": self._seed,
                "data_parallel": None if self._sharded else company.replicas,
                "check_ties": False,
            }
        )
        self.executor = Executor(
            self.schedule,
            stages,
            self._loss_fn or take_own_loss,
            group=company.group,
            device=self.device,
            **options,
        )
        if not own_loss and company.size > 1 and self.executor._loss_checks is not None:
            self.executor._loss_checks.inspect = functools.partial(check_loss, cut)

    def step(self, batch: BatchLike, /, **options: Unpack[StepOptions]) -> StepResult:
        """Runs every forward and backward, and adds to the gradients of `parameters()`."""
        with self.executor._failing_peers():
            self._check_weights()
        self._release_others()
        if self._sharded:
            # FSDP2 would keep the gradients where zero_grad() and an optimiser cannot see them.
            options["reduce_gradients"] = True
        return self._run(True, batch, options)

    def evaluate(self, batch: BatchLike, /, *, return_outputs: bool = False) -> StepResult:
        """Runs the forwards alone, with the model in evaluation mode meanwhile."""
        with in_mode(self.model, False):
            return self._run(False, batch, {"return_outputs": return_outputs})

    def train(self, mode: bool = True) -> Self:
        self.model.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        """This rank's weights, each once, under the model's own names."""
        return ((held.name, held.tensor) for held in self._held if not held.is_buffer)

    def named_buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((held.name, held.tensor) for held in self._held if held.is_buffer)

    def parameters(self) -> Iterator[torch.Tensor]:
        return (weight for _, weight in self.named_parameters())

    @property
    def step_count(self) -> int:
        """The number of calls of `step` so far, those before a checkpoint included."""
        return self.executor.step_count

    @property
    def layer_names(self) -> list[str]:
        """The module with which each layer begins. `split` counts these."""
        return [layer.name for layer in self._cut.layers]

    @property
    def layers(self) -> LayerCosts | None:
        """What was measured, as `tune` and `simulate` take it."""
        native = self._choice.layers()
        return None if native is None else LayerCosts._from_native(native)

    def save_choice(self, path: Path) -> None:
        """Writes the schedule and the split, for the option `choice`."""
        write = functools.partial(self._choice.write, os.fsencode(path))
        self._company.together(lambda: write() if self._company.leads else None)

    def save(
        self, folder: Path, optimizer: torch.optim.Optimizer | None = None, extra: Any = None
    ) -> None:
        """Replaces the checkpoint in `folder`. `load` returns `extra`."""
        # Slow to import.
        from pipeloom.pipeline import checkpoints

        self.executor.synchronize()
        facts = {"step": self.step_count, "seed": self._seed, "extra": extra}
        checkpoints.save(
            pathlib.Path(folder), self._company, self._entries(), optimizer, facts, self._layout()
        )

    def load(
        self,
        folder: Path,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        missing_ok: bool = False,
        first_extra: bool = False,
    ) -> Any:
        """Resumes from a checkpoint of any ranks and schedule, and returns its `extra`."""
        from pipeloom.pipeline import checkpoints

        path = pathlib.Path(folder)
        if not checkpoints.exists(path, self._company):
            if missing_ok:
                return None
            raise FileNotFoundError(f"{path} holds no checkpoint")
        stored = (self._rows_of(held)[0] for held in self._cut.store.all if not held.is_derived)
        shapes = {held.name: held.tensor.shape for held in stored}
        layout = None if first_extra else self._layout()
        facts = checkpoints.load(path, self._company, self._entries(), shapes, optimizer, layout)
        self._release_others()
        self._seed = facts["seed"]
        self.executor._open().resume(facts["step"], self._seed)
        return facts["extra"]

    def save_pretrained(self, folder: Path) -> None:
        """Writes what the whole model's own `save_pretrained` would."""
        self.executor.synchronize()
        cut, rank = self._cut, self._company.rank
        writer = {
            held: self.schedule.placement[stage]
            for stage, each in enumerate(self.split)
            for held in cut.held_by(each.begin, each.end)
        }
        stored = [held for held in cut.store.all if not held.is_derived]
        own = [held for held in stored if writer[held] == rank]
        hub.export(pathlib.Path(folder), self._company, self.model, stored, own, self._head)

    def close(self) -> None:
        with contextlib.closing(self._company), self._between_calls:
            self.executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __str__(self) -> str:
        return self._choice.describe()

    def _casting(self) -> contextlib.AbstractContextManager[Any]:
        if self._autocast is None:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self._autocast)

    def _rows_of(self, held: Held) -> tuple[Held, slice | None]:
        return self._head.rows.get(held.name, (held, None)) if self._head else (held, None)

    def _entries(self) -> "Entries":
        from pipeloom.pipeline.entries import Entries

        tensors = {held.name: held.tensor for held in self._held}
        users, rank = self._users(), self._company.rank
        modules = {name: each for name, each in self.model.named_modules() if rank in users[each]}
        # The last stage runs all of the glue.
        written = [name for name, each in modules.items() if users[each][-1] == rank]
        return Entries(tensors, self._head.rows if self._head else {}, modules, written)

    def _layout(self) -> str:
        replicas = self._company.replicas.size() if self._company.replicas else 1
        ends = [each.end for each in self.split]
        return repr((replicas, self._sharded, list(self.schedule.placement), ends))

    def _release_others(self) -> None:
        """From now on they would be stale."""
        if self._others:
            release(self._cut.store, self._others)
            self._others = []
            vars(self.model)["_lacks_other_ranks_weights"] = True

    def _run(self, training: bool, given: BatchLike, options: Any) -> StepResult:
        own_loss = self._loss_fn is None
        self._between_calls.close()
        with self.executor._failing_peers():
            batch = batches.as_batch(
                given, self.model, self.device, own_loss, self._head is not None
            )
            self._batch_check.check_switches(batch)
            if self._counts_unasked:
                self._batch_check.check_numbers(batch)
            if self._cut.needs_two_rows:
                check_left_padding(batch, self.schedule.num_microbatches)
            digest = self._batch_check.digest(given)
        for piece in self._pieces.values():
            piece.keeps_output = options.get("return_outputs", False)
        with self._casting():
            result = self.executor._run(
                training, batches.for_executor(batch, self._labels), options, digest=digest
            )
        if own_loss:
            result = dataclasses.replace(result, outputs=[each[1] for each in result.outputs])
        if self._sharded:
            self._between_calls.enter_context(sharding.mixing(self.parameters()))
        return result

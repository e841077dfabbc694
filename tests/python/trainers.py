"""One way to train, through either Python interface and under any schedule."""

import contextlib
import itertools

import pipeloom
import pytest
import torch
import torch.distributed as dist
from pipeloom import Batch, Executor, Stage, pipelining
from ranks import device, mse, on_ranks, seed, transport
from torch.distributed.device_mesh import DeviceMesh

SCHEDULES = ("1f1b", "interleaved", "zb-v")
INTERFACES = ("executor", "pipelining")


class Trainer:
    """`loss`, `losses`, `norm`, `metrics` and `output` are those of the latest call."""

    def __init__(self, way, stages, loss_fn, options):
        self.way = way
        stages = [each if isinstance(each, Stage) else Stage(each) for each in stages]
        options = {"timeout": 60, "first_step_timeout": 60, "transport": transport(), **options}
        if way.interface == "executor":
            mine = [stages[index] for index in way.mine]
            self.executor = Executor(
                way.schedule, mine, loss_fn, group=way.group, device=device(), **options
            )
            return
        self.stages = [
            pipelining.PipelineStage(
                stages[index].module,
                index,
                way.size,
                device(),
                group=way.group,
                tied=stages[index].tied,
                recompute=stages[index].recompute,
            )
            for index in way.mine
        ]
        self.schedule = pipelining.ScheduleCustom(self.stages, way.schedule, loss_fn, **options)
        self.executor = self.schedule.executor

    def step(self, *args, target=None, options=None, training=True, **kwargs):
        options = dict(options or {})
        if self.way.interface == "executor":
            call = self.executor.step if training else self.executor.evaluate
            result = call(Batch(*args, target=target, **kwargs), **options)
            self.output, self.losses = result.outputs, result.microbatch_losses
        else:
            call = self.schedule.step if training else self.schedule.eval
            options.setdefault("return_outputs", False)
            self.losses = []
            self.output = call(
                *args, target=target, losses=self.losses, step_options=options, **kwargs
            )
            result = self.schedule.last_result
        self.loss, self.norm, self.metrics = result.loss, result.grad_norm, result.metrics
        return self

    def evaluate(self, *args, **kwargs):
        return self.step(*args, training=False, **kwargs)


class Way:
    """A pipeline of two ranks, and with four its replica, on groups of their own."""

    def __init__(self, name, interface, microbatches=4, groups=None):
        self.name, self.interface = name, interface
        self.schedule = pipeloom.generate(name, 2, microbatches)
        self.size = self.schedule.num_stages
        self.replica, self.rank = divmod(dist.get_rank(), 2)
        self.group, self.replicas = groups or self.new_groups()
        self.mine = self.schedule.stages_of(self.rank)
        self.has_last = self.size - 1 in self.mine

    @staticmethod
    def new_groups():
        replica, rank = divmod(dist.get_rank(), 2)
        count = dist.get_world_size() // 2
        pipelines = [dist.new_group([2 * each, 2 * each + 1]) for each in range(count)]
        twins = [dist.new_group([each, each + 2]) if count > 1 else None for each in range(2)]
        return pipelines[replica], twins[rank]

    def again(self, microbatches=4):
        """On new groups, since a failure closes them."""
        return Way(self.name, self.interface, microbatches)

    def mesh(self):
        """DTensor's caches would take it for an equal mesh whose group has been closed."""
        names = (self.replicas.group_name,)
        return DeviceMesh.from_group(self.replicas, device().type, mesh_dim_names=names)

    def start(self, stages, loss_fn=mse, **options):
        return Trainer(self, stages, loss_fn, options)

    def start_on_whole_batch(self, stages, loss_fn=mse, **options):
        """pipeloom.pipelining keeps PyTorch's mean over microbatches unless it is asked."""
        return self.start(stages, loss_fn, **{"reduction": None, **options})

    @contextlib.contextmanager
    def refuses(self, message):
        """A rank that has finished its step hears of a peer's failure in its next call."""
        trainers = []
        start = self.start
        self.start = lambda *a, **k: trainers.append(start(*a, **k)) or trainers[-1]
        with pytest.raises(Exception, match=message):
            yield
            trainers[-1].executor.synchronize()
            trainers[-1].executor.align_weights()


def each_way(size=2, on="cpu", interfaces=INTERFACES):
    """A decorator that runs `body(way)` at once, for each schedule and interface."""

    def run(body):
        @on_ranks(size, on)
        def _(rank):
            for name, interface in itertools.product(SCHEDULES, interfaces):
                seed(0)
                try:
                    body(Way(name, interface))
                except BaseException as error:
                    error.add_note(f"under {name}, through {interface}")
                    raise
                dist.barrier()

    return run


def clip(parts, max_norm, *others):
    weights = [*torch.nn.ModuleList(parts).parameters(), *others]
    return torch.nn.utils.clip_grad_norm_(weights, max_norm)

"""A step of megatron-core and of DeepSpeed, on CPUs over Gloo. peers.txt lists what they need.

Each function returns this rank's weights and its step, which leaves their gradients in place.
"""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch_models import Model

CPU = torch.device("cpu")
Training = tuple[list[nn.Parameter], Callable[[], object]]


def repeated_microbatches(model: Model, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    inputs, targets = model.batch(count, CPU)
    return itertools.cycle(zip(inputs.chunk(count), targets.chunk(count), strict=True))


class Chunk(nn.Module):
    """A stage as megatron-core's schedules expect it."""

    def __init__(self, layers: nn.Module, config: object, model_type: object):
        super().__init__()
        self.layers, self.config, self.model_type = layers, config, model_type
        self.received: list[Tensor | None] = []

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        self.received[:] = received

    def forward(self, inputs: Tensor) -> Any:
        return self.layers(inputs if self.received[0] is None else self.received[0])


@functools.cache
def start_megatron() -> None:
    core = import_module("megatron.core")
    core.parallel_state.initialize_model_parallel(
        pipeline_model_parallel_size=dist.get_world_size()
    )
    # Its schedules name CUDA for their receive buffers, and for one counter in each step.
    zeros = torch.zeros
    vars(torch.cuda)["current_device"] = lambda: CPU
    vars(torch)["zeros"] = lambda *args, **named: zeros(*args, **named | {"device": CPU})


def megatron(model: Model, schedule: str, microbatches: int) -> Training:
    start_megatron()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    interleaved = schedule == "interleaved"
    count = 2 * ranks if interleaved else ranks
    virtual = 2 if interleaved else None
    # It needs only the three sizes of a message, and gives them no meaning.
    first, second, width = model.shape[0], math.prod(model.shape[1:-1]), model.shape[-1]
    model = dataclasses.replace(model, shape=(first, second, width))
    config = import_module("megatron.core.transformer").TransformerConfig(
        num_layers=len(model.layers),
        hidden_size=width,
        num_attention_heads=1,
        pipeline_dtype=torch.float32,
        pipeline_model_parallel_size=ranks,
        virtual_pipeline_model_parallel_size=virtual,
        # The default waits for a CUDA device.
        batch_p2p_sync=False,
        # On two ranks, a batch of messages would confuse the previous rank with the next.
        batch_p2p_comm=not interleaved,
        overlap_p2p_comm=interleaved,
    )
    kind = import_module("megatron.core.enums").ModelType.encoder_or_decoder
    chunks = [Chunk(model.stage(i, count), config, kind) for i in range(rank, count, ranks)]

    def forward(data: Iterator[tuple[Tensor, Tensor]], chunk: Chunk) -> tuple[Tensor, object]:
        inputs, targets = next(data)
        return chunk(inputs), lambda output: (model.loss(output, targets), {})

    schedules = import_module("megatron.core.pipeline_parallel")
    step = functools.partial(
        schedules.get_forward_backward_func(pp_size=ranks, vp_size=virtual),
        forward_step_func=forward,
        data_iterator=[repeated_microbatches(model, microbatches) for _ in chunks],
        model=chunks,
        num_microbatches=microbatches,
        seq_length=first,
        micro_batch_size=second,
    )
    return [weight for chunk in chunks for weight in chunk.parameters()], step


def deepspeed(model: Model, schedule: str, microbatches: int) -> Training:
    assert schedule == "1f1b"
    os.environ["DS_ACCELERATOR"] = "cpu"
    library = import_module("deepspeed")
    # Otherwise it compiles an all-reduce that no step here would use.
    library.ops.__compatible_ops__.clear()
    library.init_distributed("gloo")
    module = library.PipelineModule(
        [model.layer(index) for index in range(len(model.layers))],
        num_stages=dist.get_world_size(),
        loss_fn=model.loss,
        partition_method="uniform",
    )
    engine, *_ = library.initialize(
        model=module,
        optimizer=torch.optim.SGD(module.parameters()),
        config={
            "train_micro_batch_size_per_gpu": model.shape[0],
            "gradient_accumulation_steps": microbatches,
            "gradient_clipping": 0,
        },
    )
    # No other runner's step updates the weights, clears the gradients or reduces them.
    engine.optimizer.step = engine.zero_grad = lambda: None
    engine.pipeline_enable_backward_allreduce = False
    data = repeated_microbatches(model, microbatches)
    return list(module.parameters()), functools.partial(engine.train_batch, data)


RUNTIMES = {"megatron": megatron, "deepspeed": deepspeed}

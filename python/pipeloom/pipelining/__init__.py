"""The interface of `torch.distributed.pipelining`, on pipeloom's executor."""

from typing import TYPE_CHECKING, NoReturn

from pipeloom.pipelining.schedules import (
    Schedule1F1B,
    ScheduleCustom,
    ScheduleDualPipeV,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
    ScheduleLoopedBFS,
    ScheduleZBVZeroBubble,
)
from pipeloom.pipelining.schedules import _ScheduleForwardOnly as _ScheduleForwardOnly
from pipeloom.pipelining.stage import PipelineStage

__all__ = [
    "PipelineStage",
    "Schedule1F1B",
    "ScheduleCustom",
    "ScheduleDualPipeV",
    "ScheduleGPipe",
    "ScheduleInterleaved1F1B",
    "ScheduleInterleavedZeroBubble",
    "ScheduleLoopedBFS",
    "ScheduleZBVZeroBubble",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> NoReturn:
        if name in ("Pipe", "SplitPoint", "build_stage", "pipe_split", "pipeline"):
            raise ImportError(
                f"pipeloom.pipelining does not support {name}, which is part of PyTorch's tracing "
                "front end; split the model by hand and wrap each part in a PipelineStage"
            )
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""The interface of `torch.distributed.pipelining`, on pipeloom's executor.

The stages and the schedules are ours. Every other name and module is PyTorch's own.
"""

import importlib
import pkgutil
import sys
from typing import TYPE_CHECKING, Any

# First, since it says what is wrong if PyTorch is missing or is another release.
from pipeloom.executor import torch_versions

# isort: split
from torch.distributed import pipelining as _theirs
from torch.distributed.pipelining import Pipe, SplitPoint, pipe_split, pipeline

from pipeloom.pipelining._overrides import hand_out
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
from pipeloom.pipelining.stage import PipelineStage, build_stage

__all__ = [
    "Pipe",
    "PipelineStage",
    "Schedule1F1B",
    "ScheduleCustom",
    "ScheduleDualPipeV",
    "ScheduleGPipe",
    "ScheduleInterleaved1F1B",
    "ScheduleInterleavedZeroBubble",
    "ScheduleLoopedBFS",
    "ScheduleZBVZeroBubble",
    "SplitPoint",
    "build_stage",
    "pipe_split",
    "pipeline",
]

PipelineStageInfo = torch_versions.newer_pipelining_name("PipelineStageInfo")
analyze_pipeline_activation_liveness = torch_versions.newer_pipelining_name(
    "analyze_pipeline_activation_liveness"
)


def _share_modules() -> None:
    ours = {each.name for each in pkgutil.iter_modules(__path__)}
    for name in (each.name for each in pkgutil.iter_modules(_theirs.__path__)):
        if name not in ours:
            sys.modules[f"{__name__}.{name}"] = importlib.import_module(
                f".{name}", _theirs.__name__
            )
        globals()[name] = importlib.import_module(f".{name}", __name__)


_share_modules()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        return hand_out(_theirs, __name__, name)

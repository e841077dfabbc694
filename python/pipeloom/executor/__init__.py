"""Runs one rank's share of a schedule on `nn.Module` stages."""

# First, as it explains a missing or a mismatched PyTorch.
from pipeloom.executor import _native as _native
from pipeloom.executor.batch import Batch
from pipeloom.executor.context import StageContext, add_loss, report, stage_context
from pipeloom.executor.executor import Executor
from pipeloom.executor.gloo import stop_gloo_preempting
from pipeloom.executor.hooks import HookEvent, HookHandle, Profiler, Tracer
from pipeloom.executor.options import ExecutorOptions, ShardGroup, StepOptions, StepResult
from pipeloom.executor.profiling import MemoryMeter, profile_layers
from pipeloom.executor.splitting import Whole
from pipeloom.executor.stage import Stage

__all__ = [
    "Batch",
    "Executor",
    "ExecutorOptions",
    "HookEvent",
    "HookHandle",
    "MemoryMeter",
    "Profiler",
    "ShardGroup",
    "Stage",
    "StageContext",
    "StepOptions",
    "StepResult",
    "Tracer",
    "Whole",
    "add_loss",
    "profile_layers",
    "report",
    "stage_context",
    "stop_gloo_preempting",
]

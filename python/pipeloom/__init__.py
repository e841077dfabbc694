"""A compiler and runtime for pipeline-parallel training.

Importing this does not import torch. The executor's names do, at their first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pipeloom._core import VERSION, Action
from pipeloom.analysis import (
    Diagnostic,
    Diff,
    Explanation,
    Repair,
    Report,
    diff,
    explain,
    repair,
    simulate,
    stage_costs,
    validate,
)
from pipeloom.costs import Costs, LayerCosts
from pipeloom.errors import Error, ExecutorError, ScheduleError
from pipeloom.layers import Estimate, estimate
from pipeloom.registry import Generator, generate, generators, load, register
from pipeloom.schedule import Plan, Schedule, Timeline
from pipeloom.tuning import LayerRange, TuneResult, tune

__version__ = VERSION

__all__ = [
    "Action",
    "Costs",
    "Diagnostic",
    "Diff",
    "Error",
    "Estimate",
    "ExecutorError",
    "Explanation",
    "Generator",
    "LayerCosts",
    "LayerRange",
    "Plan",
    "Repair",
    "Report",
    "Schedule",
    "ScheduleError",
    "Timeline",
    "TuneResult",
    "diff",
    "estimate",
    "explain",
    "generate",
    "generators",
    "load",
    "register",
    "repair",
    "simulate",
    "stage_costs",
    "tune",
    "validate",
]

_MODULE_OF = {
    "Batch": "executor",
    "Executor": "executor",
    "HookEvent": "executor",
    "MemoryMeter": "executor",
    "Pipeline": "pipeline",
    "Profiler": "executor",
    "ShardGroup": "executor",
    "Stage": "executor",
    "StepResult": "executor",
    "Tracer": "executor",
    "Whole": "executor",
    "add_loss": "executor",
    "profile_layers": "executor",
    "report": "executor",
    "stage_context": "executor",
    "stop_gloo_preempting": "executor",
    "from_torch": "bridge",
    "to_torch": "bridge",
    "validate_torch": "bridge",
}

if TYPE_CHECKING:
    from pipeloom.bridge import from_torch as from_torch
    from pipeloom.bridge import to_torch as to_torch
    from pipeloom.bridge import validate_torch as validate_torch
    from pipeloom.executor import Batch as Batch
    from pipeloom.executor import Executor as Executor
    from pipeloom.executor import HookEvent as HookEvent
    from pipeloom.executor import MemoryMeter as MemoryMeter
    from pipeloom.executor import Profiler as Profiler
    from pipeloom.executor import ShardGroup as ShardGroup
    from pipeloom.executor import Stage as Stage
    from pipeloom.executor import StepResult as StepResult
    from pipeloom.executor import Tracer as Tracer
    from pipeloom.executor import Whole as Whole
    from pipeloom.executor import add_loss as add_loss
    from pipeloom.executor import profile_layers as profile_layers
    from pipeloom.executor import report as report
    from pipeloom.executor import stage_context as stage_context
    from pipeloom.executor import stop_gloo_preempting as stop_gloo_preempting
    from pipeloom.pipeline import Pipeline as Pipeline
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'pipeloom' has no attribute {name!r}")
        value = getattr(importlib.import_module(f"pipeloom.{_MODULE_OF[name]}"), name)
        globals()[name] = value
        return value

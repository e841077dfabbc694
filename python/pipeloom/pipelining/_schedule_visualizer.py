"""PyTorch's pictures of schedules. `pipeloom.from_torch(schedule).draw()` gives our own."""

import inspect
from typing import TYPE_CHECKING, Any

from torch.distributed.pipelining import _schedule_visualizer as theirs

from pipeloom.pipelining._base import _PipelineSchedule
from pipeloom.pipelining._overrides import hand_out


def get_schedule_ops(schedule: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own order, for the name of a schedule or for its class in either package."""
    if isinstance(schedule, type) and issubclass(schedule, _PipelineSchedule):
        if schedule.__name__ != schedule._counterpart.__name__:
            raise NotImplementedError(
                f"get_schedule_ops does not support {schedule.__name__}, which PyTorch does not "
                "have; read `pipeline_order` of such a schedule"
            )
        schedule = schedule._counterpart
    return theirs.get_schedule_ops(schedule, *args, **kwargs)


get_schedule_ops.__signature__ = inspect.signature(theirs.get_schedule_ops)  # type: ignore[attr-defined]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        return hand_out(theirs, __name__, name)

"""Has the installed PyTorch write its multi-stage schedules into a folder, as the tests' inputs.

Each is written as compute only, with messages, and with deferred receives if PyTorch has those.
"""

import inspect
import shutil
import sys
from pathlib import Path
from unittest.mock import MagicMock

from torch.distributed.pipelining import schedules

NAMES = ["DualPipeV", "Interleaved1F1B", "InterleavedZeroBubble", "LoopedBFS", "ZBVZeroBubble"]

folder = Path(sys.argv[1])
shutil.rmtree(folder, ignore_errors=True)
folder.mkdir(parents=True)
for name in NAMES:
    kind = schedules.get_schedule_class(name)
    forms = {"compute": ("compute_only", {}), "comms": ("compute_comms", {})}
    if "defer_pp_recv" in inspect.signature(kind).parameters:
        forms["deferred"] = ("compute_comms", {"defer_pp_recv": True})
    for ranks in (2, 4):
        for ending, (form, options) in forms.items():
            # Planning asks a stage only for its place in the pipeline.
            stage = MagicMock(num_stages=2 * ranks, group_size=ranks, group_rank=0, stage_index=0)
            stem = f"{name}_p{ranks}_m{2 * ranks}_v2_{ending}"
            kind([stage, stage], 2 * ranks, **options)._dump_csv(folder / f"{stem}.csv", form)

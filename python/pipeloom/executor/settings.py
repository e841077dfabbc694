"""From the options of an `Executor` to what C++ takes."""

import functools
import os
from collections.abc import Iterable
from typing import Any, get_args

import torch
import torch.distributed as dist

from pipeloom.costs import native_costs
from pipeloom.executor import groups
from pipeloom.executor.options import ExecutorOptions, Reduction, check_choice, to_bytes, to_seconds


def settings(
    options: ExecutorOptions,
    group: dist.ProcessGroup | None,
    device: torch.device,
    reduction: Reduction | None,
    counts: bool,
    stage_groups: Iterable[groups.GroupUse],
) -> dict[str, Any]:
    """It connects the transports. The other arguments replace the options of their names."""
    given = options.get("timeout")
    timeout = to_seconds(
        "timeout", groups.default_timeout(group, device) if given is None else given
    )
    first_timeout = to_seconds("first_step_timeout", options.get("first_step_timeout", 900))
    # The last is the default.
    reductions = (*get_args(Reduction), None)
    if reduction is not None:
        check_choice("reduction", reduction, get_args(Reduction))
    shapes = check_choice("shapes", options.get("shapes", "static"), ("static", "dynamic"))
    kind = check_choice("transport", options.get("transport", "c10d"), ("c10d", "nccl"))
    connect = functools.partial(
        groups.make_transport,
        device=device,
        kind=kind,
        timeout=max(timeout, first_timeout),
    )
    measures = options.get("measure_costs")
    if measures is None and options.get("costs") is not None:
        measures = False
    if (streams := options.get("streams")) is not None:
        check_choice("streams", streams, ("one", "link"))
    return {
        "reduction": reductions.index(reduction),
        "counts": counts,
        "sum_in_float32": options.get("sum_in_float32", True),
        "constant_factors": bool(options.get("constant_factors")),
        "check_ties": options.get("check_ties", True),
        "check_rows": options.get("check_rows", True),
        "check_updates": options.get("check_updates", True),
        "device": device,
        "dynamic": shapes == "dynamic",
        "costs": native_costs(options.get("costs")),
        "measure_costs": measures,
        "job_size": dist.get_world_size() if dist.is_initialized() else 1,
        "max_message_buffers": options.get("max_message_buffers"),
        "max_host_memory": to_bytes("max_host_memory", options.get("max_host_memory")),
        "streams": streams,
        "share_loss": options.get("share_loss", False),
        "share_over_wrappers": options.get("share_over_wrappers", False),
        "seed": options.get("seed"),
        "first_step": options.get("first_step", 0),
        "timeout": timeout,
        "first_step_timeout": first_timeout,
        "flight_record": os.fsencode(options.get("flight_record") or ""),
        "transport": connect(group, carries_messages=True),
        "data_parallel": connect(options.get("data_parallel")),
        "shard_groups": [
            (connect(each.group), each.replicated) for each in options.get("shard_groups", ())
        ],
        "stage_groups": [
            (
                connect(each, kind="c10d", device=groups.device_of_collectives(each, device)),
                only_reduces,
                replicas,
            )
            for each, only_reduces, replicas in stage_groups
        ],
    }

"""Refuses overrides of PyTorch's methods that pipeloom would never call."""

_OF_STAGES = [
    "forward_one_chunk",
    "forward_maybe_with_nosync",
    "backward_one_chunk",
    "backward_maybe_with_nosync",
    "backward_weight_one_chunk",
    "scale_grads",
    "perform_reduce_grad",
    "get_fwd_recv_ops",
    "get_fwd_send_ops",
    "get_bwd_recv_ops",
    "get_bwd_send_ops",
    "set_local_fwd_input",
    "set_local_bwd_input",
    "get_local_bwd_output",
    "_retrieve_recv_activations",
    "_retrieve_recv_grads",
]
_OF_SCHEDULES = [
    "_step_microbatches",
    "_compute_loss",
    "_maybe_compute_loss",
    "_maybe_get_loss",
    "_update_losses",
    "_check_inputs",
    "_split_inputs",
    "_get_microbatch_inputs",
    "_merge_outputs",
]


def _refuse(owner: object, what: str, names: list[str]) -> None:
    # Our own classes have none of these.
    if found := [name for name in names if hasattr(owner, name)]:
        raise NotImplementedError(
            f"{what} overrides {', '.join(found)}, which pipeloom's executor never calls; move "
            "that code into the stage's module, the loss function or a hook of `schedule.executor`"
        )


def refuse_overrides(schedule: object, stages: dict[int, object]) -> None:
    _refuse(schedule, type(schedule).__name__, _OF_SCHEDULES)
    for index, stage in stages.items():
        _refuse(stage, f"stage {index}", _OF_STAGES)

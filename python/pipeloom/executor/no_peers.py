"""Answers a trial's collectives with this rank's own part, since its peers may not be trying."""

from typing import Any

import torch
from torch._C._distributed_c10d import FakeWork
from torch.utils._python_dispatch import TorchDispatchMode


def _answer(name: str, args: Any) -> Any:
    if name == "_c10d_functional::all_reduce":
        return args[0].clone()
    if name == "_c10d_functional::wait_tensor":
        return args[0]
    results, own = args[:2]
    if name == "c10d::allgather_":
        for result in results[0]:
            result.copy_(own[0])
    elif name == "c10d::_allgather_base_":
        results.view(-1, own.numel()).copy_(own.flatten())
    elif name == "c10d::_reduce_scatter_base_":
        results.copy_(own.flatten()[: results.numel()].view_as(results))
    elif name != "c10d::allreduce_":
        raise RuntimeError(f"a trial cannot do without the peers in {name}")
    return results, FakeWork().boxed()


class NoPeers(TorchDispatchMode):
    """It knows those of tensor and sequence parallelism, and fails at any other."""

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if "c10d" not in function.namespace or function._opname == "_wrap_tensor_autograd":
            return function(*args, **(kwargs or {}))
        with torch.no_grad():
            return _answer(function._schema.name, args)

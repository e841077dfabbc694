"""A rank's entries in a checkpoint, which has an output layer's pieces as one tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint import metadata, planner

from pipeloom.pipeline.head import Rows


class _Parts(torch.Tensor):
    """Has the whole's shape and no memory, and shows torch.distributed.checkpoint its parts."""

    by_offset: dict[torch.Size, torch.Tensor]

    def __create_chunk_list__(self) -> list[metadata.ChunkStorageMetadata]:
        return [
            metadata.ChunkStorageMetadata(at, part.shape) for at, part in self.by_offset.items()
        ]

    def __create_write_items__(self, name: str, _: Any) -> list[planner.WriteItem]:
        properties = metadata.TensorProperties(self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: metadata.MetadataIndex) -> torch.Tensor:
        assert index.offset is not None
        return self.by_offset[index.offset]


class Entries:
    """`rows` has the pieces' weights, by their names.

    `modules` are those that the rank runs. It is to save the extra state of those `written`.
    """

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        rows: Mapping[str, Rows],
        modules: Mapping[str, nn.Module],
        written: Sequence[str],
    ) -> None:
        self.tensors, self._rows = tensors, rows
        self._modules, self._written = modules, written
        self.state: dict[str, Any] = {}
        for name, tensor in tensors.items():
            self.add(f"model.{self.stored_name(name)}", name, tensor.detach())

    def extra_states(self) -> dict[str, Any]:
        own = ((name, self._modules[name]) for name in self._written)
        plain = nn.Module.get_extra_state
        return {
            k: each.get_extra_state() for k, each in own if type(each).get_extra_state is not plain
        }

    def set_extra_states(self, states: Mapping[str, Any]) -> None:
        for name in sorted(states.keys() & self._modules.keys()):
            self._modules[name].set_extra_state(states[name])

    def stored_name(self, name: str) -> str:
        return self._rows[name].whole.name if name in self._rows else name

    def stored_shape(self, name: str) -> torch.Size:
        return (self._rows[name].whole.tensor if name in self._rows else self.tensors[name]).shape

    def add(self, key: str, name: str, values: torch.Tensor) -> None:
        """`values` are the tensor `name`, or its state in the optimiser."""
        if name not in self._rows:
            self.state[key] = values
            return
        if values.shape != self.tensors[name].shape:
            raise ValueError(
                f"{key} is not one number for each of the weight's, so it cannot be joined from "
                "an output layer's pieces, nor cut into them"
            )
        if key not in self.state:
            hollow = torch.empty((), dtype=values.dtype).expand(self.stored_shape(name))
            self.state[key] = hollow.as_subclass(_Parts)
            self.state[key].by_offset = {}
        offset = torch.Size([self._rows[name].rows.start] + [0] * (values.dim() - 1))
        self.state[key].by_offset[offset] = values

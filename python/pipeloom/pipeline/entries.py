"""A rank's entries in a checkpoint, which has an output layer's pieces as one tensor."""

from collections.abc import Mapping
from typing import Any

import torch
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
    """`rows` has the pieces' weights, by their names."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], rows: Mapping[str, Rows]) -> None:
        self.tensors, self._rows = tensors, rows
        self.state: dict[str, Any] = {}
        for name, tensor in tensors.items():
            self.add(f"model.{self.stored_name(name)}", name, tensor.detach())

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

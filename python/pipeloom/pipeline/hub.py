"""Hugging Face folders, read and written a tensor at a time.

All that leans on the internals of transformers is here.
"""

import contextlib
import copy
import functools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeloom.errors import ExecutorError
from pipeloom.executor.boundary import is_dtensor
from pipeloom.pipeline.company import Company
from pipeloom.pipeline.head import Head
from pipeloom.pipeline.store import Held, list_held

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
# What PEFT adds to the name of a weight that it wraps.
_WRAPPING = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def _refusal(name: object, why: str) -> ExecutorError:
    return ExecutorError(f"{name}: {why}", "INVALID_ARGUMENT")


def hollow_model(name: str, dtype: torch.dtype | None) -> nn.Module:
    """As `from_pretrained` would give it, but on the meta device."""
    transformers = import_module("transformers")
    config = transformers.AutoConfig.from_pretrained(name)
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    if kind is None or getattr(config, "quantization_config", None):
        raise _refusal(
            name,
            "its config names no class of transformers, or is quantised; load the model yourself, "
            "and give that",
        )
    dtype = dtype or config.dtype or Folder.first_type(name)
    with torch.device("meta"):
        model = kind._from_config(config, dtype=dtype)
    for held in list_held(model):
        if not held.is_buffer and not held.tensor.is_meta:
            held.put(held.like(held.tensor.to("meta", dtype)))
    for pattern, wide in model._get_dtype_plan(dtype).items():
        for held in list_held(model):
            if re.search(pattern, held.name) and held.tensor.is_floating_point():
                held.put(held.like(held.tensor.to(wide)))
    if model.can_generate():
        with contextlib.suppress(OSError):
            model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    result: nn.Module = model.eval()
    return result


def pretrained_within(model: nn.Module) -> tuple[str, Any] | None:
    """The outermost model of transformers, with its path."""
    found = (each for each in model.named_modules() if hasattr(type(each[1]), "_from_config"))
    return next(found, None)


def _files(name: str) -> list[str]:
    if os.path.isfile(name):
        return [name]
    find = functools.partial(
        import_module("transformers.utils").cached_file,
        name,
        _raise_exceptions_for_missing_entries=False,
    )
    if single := find(_SINGLE):
        return [single]
    if not (index := find(_INDEX)):
        raise _refusal(
            name,
            f"it has neither {_SINGLE} nor its index; pass weights=False to start from random ones",
        )
    shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    found = [find(shard) for shard in shards]
    if None in found:
        raise _refusal(name, f"{shards[found.index(None)]} is missing")
    return found


def _open(file: str) -> Any:
    safetensors = import_module("safetensors")
    try:
        return safetensors.safe_open(file, "pt")
    except safetensors.SafetensorError as error:
        raise ExecutorError(f"{file} is damaged: {error}", "DATA_LOSS") from error


class Folder:
    """The weights that a name, a folder or a safetensors file has for `model`."""

    def __init__(self, name: str, model: nn.Module) -> None:
        self._name = name
        self._file_of = {key: file for file in _files(name) for key in _open(file).keys()}  # noqa: SIM118
        self._model: Any
        self._prefix, self._model = pretrained_within(model) or ("", None)
        # By the model's name: the first name that a conversion gives, the conversion, and its
        # keys in the files with the pattern that each fits.
        self._recipes: dict[str, tuple[str, Any, list[tuple[str, str | None]]]] = {}
        if self._model is None:
            self._recipes = {key: (key, None, [(key, None)]) for key in self._file_of}
        else:
            self._rename({self._plain(n): 0 for held in list_held(model) for n in held.names})

    @staticmethod
    def first_type(name: str) -> torch.dtype:
        file = _open(_files(name)[0])
        tensors = map(file.get_tensor, file.keys())
        return next((t.dtype for t in tensors if t.is_floating_point()), torch.float32)

    def _plain(self, name: str) -> str:
        return _WRAPPING.sub("", name).removeprefix(self._prefix + ".")

    def _rename(self, wanted: Mapping[str, object]) -> None:
        loading = import_module("transformers.core_model_loading")
        mapping = import_module("transformers.conversion_mapping")
        changes = mapping.get_model_conversion_mapping(self._model)
        renamings = [each for each in changes if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in changes if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        rename, prefix = loading.rename_source_key, self._model.base_model_prefix
        for key in sorted(self._file_of, key=loading.dot_natural_key):
            name, pattern = rename(key, renamings, converters, prefix, wanted)
            if name not in wanted and key in wanted:
                name, pattern = rename(key, [], [], prefix, wanted)
            converter = by_pattern.get(pattern)
            recipe = self._recipes.setdefault(name, (name, converter, []))
            recipe[2].append((key, pattern))
            targets = converter.target_patterns if converter else []
            for other in targets[1:]:
                self._recipes[name.replace(targets[0], other)] = recipe

    def stored_name(self, held: Held) -> str | None:
        found = [name for name in map(self._plain, held.names) if name in self._recipes]
        keys = [self._recipes[name][2][0][0] for name in found]
        for key in keys[1:]:
            if key != keys[0] and not torch.equal(self._read(keys[0]), self._read(key)):
                raise _refusal(
                    self._name,
                    f"it has different values for {keys[0]} and {key}, which are one weight in the "
                    "model; set tie_word_embeddings to false in its config",
                )
        return found[0] if found else None

    def _read(self, key: str) -> torch.Tensor:
        """It maps the file, and takes no memory until it is touched."""
        tensor: torch.Tensor = _open(self._file_of[key]).get_tensor(key)
        return tensor

    def read(self, held: Held, name: str, rows: slice | None) -> torch.Tensor:
        first, converter, keys = self._recipes[name]
        if converter is None:
            values = self._read(keys[0][0])
        else:
            converter = copy.deepcopy(converter)
            for key, pattern in keys:
                converter.add_tensor(first, key, pattern, functools.partial(self._read, key))
            made = converter.convert(first, model=self._model, config=self._model.config)[name]
            values = made[0] if isinstance(made, list) else made
        if values.shape != held.tensor.shape:
            raise _refusal(
                self._name,
                f"{name} has the shape {tuple(values.shape)} there, and "
                f"{tuple(held.tensor.shape)} in the model",
            )
        values = values if rows is None else values[rows]
        return values.to(held.tensor.dtype, copy=True, memory_format=torch.contiguous_format)


def _replace_files(draft: Path, folder: Path) -> None:
    """The file that names the others comes last."""
    names = sorted(os.listdir(draft), key=lambda name: name in (_SINGLE, _INDEX))
    for name in names:
        if (folder / name).is_dir():
            _replace_files(draft / name, folder / name)
        else:
            os.replace(draft / name, folder / name)
    # They would be loaded in place of the new ones, or only take room.
    for name in os.listdir(folder) if {_SINGLE, _INDEX} & {*names} else ():
        if name not in names and (name in (_SINGLE, _INDEX) or _SHARD.fullmatch(name)):
            (folder / name).unlink()


def export(
    folder: Path,
    company: Company,
    model: Any,
    everything: Sequence[Held],
    own: Sequence[Held],
    head: Head | None,
) -> None:
    """Each rank writes its `own`, and the leader has the model save views of those files."""
    if not hasattr(model, "save_pretrained"):
        raise TypeError(f"{type(model).__name__} has no save_pretrained(); use save()")

    def make_draft() -> str | None:
        if not company.leads:
            return None
        folder.mkdir(parents=True, exist_ok=True)
        return os.path.basename(tempfile.mkdtemp(prefix=".pipeloom-", dir=folder))

    def write_own() -> None:
        if company.replica == 0:
            import_module("safetensors.torch").save_file(values, draft / str(company.rank))

    def join() -> None:
        if not company.leads:
            return
        files = [_open(str(draft / str(rank))) for rank in range(company.size)]
        views = {key: file.get_tensor(key) for file in files for key in file.keys()}  # noqa: SIM118
        parts: dict[Held, list[torch.Tensor]] = {}
        for held in everything:
            rows = head and head.rows.get(held.name)
            parts.setdefault(rows.whole if rows else held, []).append(views[held.name])
        state = {}
        for held, each in parts.items():
            state.update(dict.fromkeys(held.names, torch.cat(each) if each[1:] else each[0]))
        with head.undone() if head else contextlib.nullcontext():
            model.save_pretrained(draft / "whole", state_dict=state, max_shard_size="5GB")
        _replace_files(draft / "whole", folder)

    draft = folder / str(company.together(make_draft)[0])
    try:
        values = {}
        for held in own:
            tensor = held.tensor.detach()
            whole = tensor.full_tensor() if is_dtensor(tensor) else tensor
            if company.replica == 0:
                values[held.name] = whole.cpu().contiguous()
        company.together(write_own)
        values.clear()
        company.together(join)
    finally:
        if company.leads:
            shutil.rmtree(draft, ignore_errors=True)

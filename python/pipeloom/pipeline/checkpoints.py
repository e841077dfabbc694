"""Checkpoints in the format of torch.distributed.checkpoint, which know nothing of stages.

The data goes to a new subfolder. One rename then puts its index in place of the old one, so the
folder is a whole checkpoint at every moment.
"""

import contextlib
import dataclasses
import functools
import hashlib
import io
import os
import pickle
import re
import shutil
import uuid
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from pipeloom.errors import ExecutorError
from pipeloom.pipeline import extras, optimizer_state
from pipeloom.pipeline.company import Company
from pipeloom.pipeline.entries import Entries

VERSION = 1
_INDEX = ".metadata"
_HEADER = "pipeloom"
# The header has the leader's `extra`. A rank that has another stores it under its replica and rank.
_EXTRA = "extra."
_DATA = re.compile(r"data-[0-9a-f]{32}")


def _refusal(folder: Path, why: str) -> ExecutorError:
    return ExecutorError(f"{folder}: {why}", "INVALID_ARGUMENT")


@contextlib.contextmanager
def _reporting(folder: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    # It is no Exception.
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise ExecutorError(f"{folder}: rank {rank}: {cause}", "DATA_LOSS") from error


def _pack(value: object) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def _unpack(data: bytes | bytearray) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _as_entry(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _read_entry(folder: Path, stored: Mapping[str, Any], key: str) -> Any:
    data = bytearray(stored[key].size[0])
    with _reporting(folder):
        state = {key: torch.frombuffer(data, dtype=torch.uint8)}
        dcp.load(state, checkpoint_id=folder, no_dist=True)
    return _unpack(data)


def _own_extra(company: Company) -> str:
    return f"{_EXTRA}{company.replica}.{company.rank}"


def _commit(folder: Path, data: Path) -> None:
    index = dcp.FileSystemReader(data).read_metadata()
    for key, place in index.storage_data.items():
        path = f"{data.name}/{place.relative_path}"
        index.storage_data[key] = dataclasses.replace(place, relative_path=path)
    with (data / _INDEX).open("wb") as file:
        pickle.dump(index, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(data / _INDEX, folder / _INDEX)
    for old in folder.iterdir():
        if old != data and _DATA.fullmatch(old.name):
            shutil.rmtree(old, ignore_errors=True)


def save(
    folder: Path,
    company: Company,
    entries: Entries,
    optimizer: torch.optim.Optimizer | None,
    facts: Mapping[str, Any],
    layout: str,
) -> None:
    """`load` returns `facts`. `layout` tells which rank has which layers."""
    state = entries.state
    digest = b""

    def prepare() -> tuple[str, dict[str, Any], bytes, dict[str, Any]]:
        nonlocal digest
        weights = optimizer_state.describe(optimizer, entries) if optimizer else {}
        try:
            plain = _unpack(_pack((weights, entries.extra_states(), facts)))
        except Exception as error:
            raise TypeError(
                "extra, the optimiser's state and the modules' extra state may hold only tensors, "
                "numbers, texts, lists and dicts; give an object's state_dict()"
            ) from error
        name = f"data-{uuid.uuid4().hex}"
        if company.leads:
            (folder / name).mkdir(parents=True)
        state[_own_extra(company)] = _as_entry(extra := _pack(facts["extra"]))
        digest = hashlib.sha256(extra).digest()
        return name, plain[0], digest, plain[1]

    def check_shared() -> None:
        if not data.is_dir():
            raise _refusal(folder, "not every rank sees this folder; use a shared file system")

    prepared = company.together(prepare)
    data = folder / prepared[0][0]
    try:
        company.together(check_shared)
        if facts["extra"] is None or digest == prepared[0][2]:
            del state[_own_extra(company)]
        if company.leads:
            weights = {name: each for own in prepared for name, each in own[1].items()}
            modules = {name: each for own in reversed(prepared) for name, each in own[3].items()}
            kind = optimizer and type(optimizer).__name__
            header = {"version": VERSION, "optimizer": kind, "weights": weights, **facts}
            state[_HEADER] = _as_entry(_pack(header | {"layout": layout, "modules": modules}))
        with _reporting(folder):
            dcp.save(state, checkpoint_id=data, process_group=company.everyone)
    except BaseException:
        shutil.rmtree(data, ignore_errors=True)
        raise
    company.together(lambda: _commit(folder, data) if company.leads else None)


def exists(folder: Path, company: Company) -> bool:
    found = company.together((folder / _INDEX).exists)
    if any(found) and not all(found):
        raise _refusal(folder, "only some ranks see a checkpoint there; use a shared file system")
    return found[0]


def _read_header(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        stored: dict[str, Any] = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    except Exception as error:
        raise ExecutorError(f"{folder / _INDEX} is damaged: {error!r}", "DATA_LOSS") from error
    if _HEADER not in stored:
        raise _refusal(folder, "this checkpoint was not written by Pipeline.save()")
    header = _read_entry(folder, stored, _HEADER)
    if header["version"] > VERSION:
        raise _refusal(
            folder, f"it has version {header['version']}, and this release reads up to {VERSION}"
        )
    return header, stored


def _check_model(folder: Path, stored: Mapping[str, Any], shapes: Mapping[str, torch.Size]) -> None:
    sizes = {key[6:]: each.size for key, each in stored.items() if key.startswith("model.")}
    for name in sorted(sizes.keys() | shapes.keys()):
        if sizes.get(name) != shapes.get(name):
            there, here = (
                tuple(each[name]) if name in each else "missing" for each in (sizes, shapes)
            )
            raise _refusal(folder, f"it is of another model: {name} is {there} there, {here} here")


def load(
    folder: Path,
    company: Company,
    entries: Entries,
    shapes: Mapping[str, torch.Size],
    optimizer: torch.optim.Optimizer | None,
    layout: str | None,
) -> dict[str, Any]:
    """`shapes` are of the whole model's tensors. Without `layout`, `extra` is the leader's."""
    state = entries.state
    header: dict[str, Any] = {}
    restoring: optimizer_state.Restoring | None = None

    def prepare() -> None:
        nonlocal restoring
        read, stored = _read_header(folder)
        header.update(read)
        _check_model(folder, stored, shapes)
        others = sorted(key for key in stored if key.startswith(_EXTRA) and layout is not None)
        if header.get("layout") != layout:
            each = (_read_entry(folder, stored, key) for key in others)
            header["extra"] = functools.reduce(extras.join, each, header["extra"])
        elif _own_extra(company) in others:
            header["extra"] = _read_entry(folder, stored, _own_extra(company))
        if optimizer is None:
            return
        if header["optimizer"] != type(optimizer).__name__:
            raise _refusal(
                folder,
                f"it holds the state of {header['optimizer'] or 'no optimiser'}, and the optimiser "
                f"is {type(optimizer).__name__}; leave it out to load the weights alone",
            )
        restoring = optimizer_state.Restoring(optimizer, entries, header["weights"], stored)

    company.together(prepare)
    if optimizer is not None:
        # It would be held twice.
        optimizer.state.clear()
    with _reporting(folder):
        dcp.load(state, checkpoint_id=folder, process_group=company.everyone)
    entries.set_extra_states(header.get("modules", {}))
    if restoring is not None:
        restoring.finish()
    return header

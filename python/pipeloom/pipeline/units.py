"""Finds, from a model's tree alone, the modules before which it may be cut."""

from typing import NamedTuple

from torch import nn


class Unit(NamedTuple):
    """A module with weights that runs whole on one rank. All code between units is glue."""

    name: str
    is_block: bool


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _has_state(module: nn.Module) -> bool:
    return any(
        tensor is not None and name not in each._non_persistent_buffers_set
        for each in module.modules()
        for name, tensor in (*each._parameters.items(), *each._buffers.items())
    )


def _is_stack(name: str, module: nn.Module) -> bool:
    numbered = isinstance(module, nn.ModuleDict) and all(key.isdigit() for key in module)
    # Experts stand side by side.
    return (
        (numbered or isinstance(module, nn.ModuleList | nn.Sequential))
        and "expert" not in name.rpartition(".")[2]
        and any(map(_has_state, module.children()))
    )


def _is_group(name: str, module: nn.Module) -> bool:
    """Whether it is mostly blocks of one class, as a stage of a vision model is."""
    return any(
        _is_stack(path, stack)
        and len(list(stack.children())) > 1
        and len(set(map(type, stack.children()))) == 1
        and 2 * _size(stack) > _size(module)
        for path, stack in ((name, module), *module.named_children())
    )


def find_units(model: nn.Module) -> dict[nn.Module, Unit]:
    units: dict[nn.Module, Unit] = {}

    def visit(name: str, module: nn.Module) -> None:
        is_stack = _is_stack(name, module)
        sizes = [size for size in map(_size, module.children()) if size]
        is_even = len(sizes) > 1 and len(set(sizes)) == 1
        for key, child in module.named_children():
            path = f"{name}.{key}" if name else key
            if is_stack:
                opens = not is_even and _is_group(path, child)
            else:
                opens = any(_is_stack(*each) for each in child.named_modules(prefix=path))
            if opens or isinstance(child, nn.ModuleList | nn.ModuleDict):
                visit(path, child)
            elif _has_state(child):
                units.setdefault(child, Unit(path, is_stack))

    visit("", model)
    if any(unit.is_block for unit in units.values()):
        return units
    return {module: Unit(unit.name, True) for module, unit in units.items()}

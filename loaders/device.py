"""Move and pin batches of any shape."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.utils._pytree import tree_map

from h5store.errors import UsageError

Device = torch.device | str | int


def to_device(batch: Any, device: Device, non_blocking: bool | None = None) -> Any:
    """Return a batch with every tensor on `device`, however it is nested.

    By default, pinned tensors are copied without blocking. `use_cache` stays where it is, since a
    model reads it as a Python flag.
    """
    device = parsed(device)

    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            unblocked = value.is_pinned() if non_blocking is None else non_blocking
            return value.to(device, non_blocking=unblocked)
        return value.to(device) if hasattr(value, "to") else value

    return _each(batch, move)


def can_pin() -> bool:
    """Apple's GPUs share the host's memory, and torch cannot pin it for them."""
    if not torch.accelerator.is_available():
        return False
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type != "mps"


def pinned(batch: Any) -> Any:
    return _each(batch, lambda v: v.pin_memory() if hasattr(v, "pin_memory") else v)


def parsed(device: Device) -> torch.device:
    """Parse a device without touching it: "cuda" must mean the one that is current later."""
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        reason = str(error).splitlines()[0]
        raise UsageError(f"device={device!r} cannot be used: {reason}") from None


def _each(batch: Any, change: Callable[[Any], object]) -> Any:
    """Map over the containers that torch knows, and also over any mapping or dataclass."""

    def changed(value: Any) -> object:
        if isinstance(value, Mapping):
            mapping = copy.copy(value) if isinstance(value, MutableMapping) else dict(value)
            mapping.update({k: _each(v, change) for k, v in value.items() if k != "use_cache"})
            return mapping
        if hasattr(value, "to") or not hasattr(type(value), "__dataclass_fields__"):
            return change(value)
        same_kind = copy.copy(value)
        for name in (field.name for field in dataclasses.fields(value)):
            object.__setattr__(same_kind, name, _each(getattr(value, name), change))
        return same_kind

    def is_leaf(value: object) -> bool:
        # What can move itself knows best: a PackedSequence keeps its sizes on the CPU.
        return isinstance(value, Mapping) or hasattr(value, "to")

    return tree_map(changed, batch, is_leaf=is_leaf)

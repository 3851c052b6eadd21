"""Makes a torch tensor safe to import, without importing torch."""

from __future__ import annotations

import sys
from typing import Any

from storage_core._base import layout
from storage_core.errors import InvalidArgumentError, OutOfBoundsError


def is_tensor(data: object) -> bool:
    return isinstance(data, getattr(sys.modules.get("torch"), "Tensor", ()))


def detached(tensor: Any) -> Any:
    """Return a tensor of our own on the same memory.

    A capsule holds the tensor and not its memory, which `module.half()`, `tensor.data = ...` and
    `set_()` replace. Nobody else can do those to this one. It also needs no gradient, which
    DLPack would refuse.
    """
    try:
        return tensor.detach()
    except (RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"The {type(tensor).__name__} has no values: {error}") from error


def require_memory(tensor: Any) -> None:
    """Raise unless the tensor's elements lie in its storage, which torch's export never checks."""
    if tensor.is_meta or str(tensor.layout) != "torch.strided" or not tensor.numel():
        return  # torch's export refuses the first two in its own words.
    try:
        storage = tensor.untyped_storage()
        nbytes = storage.nbytes()
        has_memory = storage.device.type != "meta" and (not nbytes or storage.data_ptr())
        end = tensor.storage_offset() + layout.extent(tuple(tensor.shape), tensor.stride())[1]
    except RuntimeError:
        has_memory = False
    if not has_memory:
        raise InvalidArgumentError(
            f"The {type(tensor).__name__} has no memory of its own. Pass a plain tensor, such as "
            "a DTensor's to_local() or full_tensor()."
        )
    if end * tensor.element_size() > nbytes:
        raise OutOfBoundsError(
            f"The {type(tensor).__name__} needs {end * tensor.element_size()} bytes, but its "
            f"storage has been resized to {nbytes}. Gather or restore its values first."
        )

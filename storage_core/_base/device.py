"""The name of a device. Naming one loads nothing and says nothing of whether it exists."""

from __future__ import annotations

import re
from typing import Protocol

from storage_core.errors import InvalidArgumentError

_SPELLING = re.compile(r"([a-z][a-z0-9_-]*)(?::([0-9]{1,18}))?")
_ALIASES = {"xpu": "opencl"}
_SINGLE = ("cpu", "meta")


class TorchDevice(Protocol):
    """`torch.device`, for type checkers."""

    @property
    def type(self) -> str: ...
    @property
    def index(self) -> int | None: ...


class Device:
    """A kind of device and an index, parsed from a string such as `"cuda:1"`.

    Case and outer spaces are ignored, the index defaults to 0, and `xpu` means `opencl`.
    A `torch.device` means its `str()`.
    """

    __slots__ = ("_index", "_kind")

    def __init__(self, device: DeviceLike) -> None:
        is_torch = (type(device).__module__, type(device).__name__) == ("torch", "device")
        text = str(device).strip().lower() if is_torch or isinstance(device, str | Device) else ""
        match = _SPELLING.fullmatch(text)
        if match is None:
            raise InvalidArgumentError(
                f"{device!r} does not name a device. Write a kind and an optional index, "
                'such as "cpu" or "cuda:1".'
            )
        self._kind: str = _ALIASES.get(match[1], match[1])
        self._index = int(match[2] or 0)

    @property
    def kind(self) -> str:
        """The name of the backend, such as `"cuda"`."""
        return self._kind

    @property
    def index(self) -> int:
        """Which of the backend's devices this is."""
        return self._index

    def __str__(self) -> str:
        if self._kind in _SINGLE and not self._index:
            return self._kind
        return f"{self._kind}:{self._index}"

    def __repr__(self) -> str:
        return f"Device({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Device):
            return NotImplemented
        return self._kind == other._kind and self._index == other._index

    def __hash__(self) -> int:
        return hash((self._kind, self._index))


DeviceLike = str | Device | TorchDevice

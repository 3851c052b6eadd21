"""A device with sizes and no memory, on which the pool counts what a real one would use."""

from __future__ import annotations

from typing import NoReturn

from storage_core.backend import DeviceInfo
from storage_core.errors import MetaStorageError


class MetaHandle:
    """A size with nothing behind it. The core sends it no work."""

    __slots__ = ("nbytes",)
    native = None

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise MetaStorageError("This storage has no memory to read or write.")

    write = read = copy_from = _refuse

    def free(self) -> None:
        pass


class MetaBackend:
    api_version = 1

    def devices(self) -> list[DeviceInfo]:
        return [DeviceInfo("sizes without memory")]

    def allocate(self, index: int, nbytes: int) -> MetaHandle:
        return MetaHandle(nbytes)

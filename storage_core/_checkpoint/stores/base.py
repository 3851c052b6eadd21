"""Store: all that a save knows about where bytes go."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

Write: TypeAlias = Callable[[memoryview], object]
"""Appends bytes. It is done with their memory when it returns."""


class Sink(ABC):
    """Where files can be written.

    Attributes:
        key: Equal for two that are the same place.
    """

    key: Hashable

    def describe(self, name: str = "") -> str:
        """Return what messages call one of its files, or with no name the folder."""
        return name

    @abstractmethod
    def replace(self, name: str, size: int) -> AbstractContextManager[Write]:
        """Write `size` bytes. When the block ends well they are durable, and take the name."""


class Store(Sink):
    """A folder. Each change to it is one step, which every later call sees."""

    @abstractmethod
    def create(
        self, name: str, size: int, like: str | None = None
    ) -> AbstractContextManager[Write]:
        """Like `replace`, for a name that nobody reads yet. It gets the permissions of `like`."""

    @abstractmethod
    def make(self) -> None:
        """Make the folder if it is missing."""

    @abstractmethod
    def names(self) -> list[str]:
        """List what lies directly in it."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """Return all of a small file, or None if it is missing."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file if it is there."""

    @abstractmethod
    def abandon(self, name: str) -> None:
        """Discard the hidden remains of writes, to any name that starts so, that never ended."""

    def holding(self, name: str = "") -> AbstractContextManager[object]:
        """Lock a file or the folder for as long as this process lives, if the store has locks."""
        return nullcontext()

    def is_held(self, name: str) -> bool:
        return False

    def put(self, name: str, data: bytes) -> None:
        with self.replace(name, len(data)) as write:
            write(memoryview(data))

"""Stands in for Cython's own module, which the compiler is given in place of this one."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

compiled: bool = False


def cclass(cls: T) -> T:
    """Once compiled, this class is a C struct, with the fields that its `.pxd` file lists."""
    return cls


def no_gc(cls: T) -> T:
    """Once compiled, the cycle collector does not track this class, which also saves 16 bytes."""
    return cls


def freelist(count: int) -> Callable[[T], T]:
    """Once compiled, this class keeps the memory of `count` dropped objects for its next ones."""
    return lambda cls: cls


def locals(**types: type) -> Callable[[T], T]:
    """Give C types to the variables of a method whose class is not in a `.pxd` file."""
    return lambda method: method

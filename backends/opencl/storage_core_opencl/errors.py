"""Turns OpenCL's ways of saying "full" into the MemoryError that the core acts on."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import pyopencl as cl

P = ParamSpec("P")
R = TypeVar("R")

_OUT_OF_MEMORY = {
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,  # Above the largest allocation: the core never asks for 0.
}


def raise_if_out_of_memory(error: cl.Error) -> None:
    if error.code in _OUT_OF_MEMORY:
        raise MemoryError(str(error)) from error


def may_run_out_of_memory(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that allocates or enqueues: drivers commit memory only on its first use."""

    @functools.wraps(function)
    def translating(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except cl.Error as error:
            raise_if_out_of_memory(error)
            raise

    return translating

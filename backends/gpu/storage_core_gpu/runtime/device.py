"""One GPU, and the places where CUDA and ROCm differ.

Both keep a current device for each thread, and it belongs to the caller: every call that depends
on it goes through `Device.call`, which puts it back.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, ParamSpec, TypeVar

from storage_core_gpu.runtime.cupy_api import Cuda, Status

P = ParamSpec("P")
R = TypeVar("R")


class Device(ABC):
    """One GPU, usable from any thread."""

    kind: ClassVar[str]
    platform: ClassVar[str]  # Its name in messages.
    # DLPack's numbers for the device type, and for the default streams, the legacy one first.
    dl_type: ClassVar[int]
    dl_default_streams: ClassVar[tuple[int, ...]]
    # Kernel text that names the hardware's conversions, and the compiler's options.
    conversions: ClassVar[str]
    options: ClassVar[tuple[str, ...]]

    def __init__(self, cuda: Cuda, index: int) -> None:
        self.cuda = cuda
        self.runtime = cuda.runtime
        self.index = index

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}"

    def call(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call `function` with this device current. Out of memory becomes MemoryError."""
        previous = None
        try:
            previous = self.current()
            if previous != (own := self.own()):
                self.make_current(own)
            else:
                previous = None
            return function(*args, **kwargs)
        except (self.runtime.CUDARuntimeError, self.cuda.driver.CUDADriverError) as error:
            if error.status == Status.MEMORY_ALLOCATION:
                raise MemoryError(f"{self}: {error}") from error
            raise
        finally:
            if previous is not None:
                self.make_current(previous)

    def ask_any(self, question: Callable[[int], R], argument: int) -> R:
        """Call a function that gives the same answer whichever device is current."""
        return question(argument)

    def problem(self) -> str | None:
        """The `Compiler` capability: say why no kernel can be built for this GPU, if so."""
        return None

    @abstractmethod
    def current(self) -> int:
        """Return the number by which the runtime knows what this thread has current."""

    @abstractmethod
    def own(self) -> int:
        """Return that number for this device."""

    @abstractmethod
    def make_current(self, number: int) -> None: ...

    @abstractmethod
    def owner_of_stream(self, native: Any, handle: int) -> int:
        """Return the index of the device whose stream this is, or raise ValueError."""

    @abstractmethod
    def has_memory_pool(self) -> bool:
        """Say whether `mallocAsync` works."""

    @abstractmethod
    def architecture(self) -> str:
        """Name the GPU's instruction set. Left to find that out, CuPy would call `setDevice`."""

"""Optional abilities of a device, each returned by `Backend.capability(index, protocol)`.

The promises made to `StorageHandle` hold here too. A fast path declines by returning
`NotImplemented` before it changes anything, and the core then uses its fallback.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from types import NotImplementedType
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from storage_core.backend.required import StorageHandle, Stream, attribute


class Runtime(Protocol):
    """Shows users the runtime in which the device's buffers live."""

    @attribute
    def context(self) -> object:
        """What `storage_core.runtime(device)` returns."""


class Streams(Protocol):
    """Makes the device asynchronous: every call then receives one of these streams."""

    def default(self) -> Stream:
        """Return the stream for work outside any `with stream:` block. Asked for once."""

    def create(self) -> Stream:
        """Make a stream that runs independently of the others."""

    def wrap(self, native: Any) -> Stream:
        """Wrap a user's own stream and keep it alive.

        Raise TypeError or ValueError unless it is an in-order stream of this device.
        """

    def synchronize(self) -> None:
        """Wait for all work on the device, on every stream that the backend can reach."""


class HostMemory(Protocol):
    """Declares that the host can address the device's memory, so transfers need no staging.

    A backend for the kind `cpu` must have this and `Adoption`, and its blocks are 64-byte aligned.
    """

    def view(self, handle: Any) -> memoryview:
        """Return the handle's own bytes, flat and writable, valid until `free`."""


class WriteMapping(Protocol):
    """Lets the host write a range in place, so that a load copies each byte once.

    Several disjoint ranges of a handle may be mapped at once. Nothing else uses it meanwhile.

    It may have `keeps_contents = True`, to promise that a mapped range shows what it holds, at no
    cost. `put` then writes scattered pages of a mapped range, and leaves the rest alone.
    """

    def map_for_writing(
        self, target: Any, offset: int, nbytes: int, stream: Any
    ) -> memoryview | NotImplementedType:
        """Wait for the earlier work on `stream`, and return the range as flat, writable bytes.

        Without `keeps_contents`, the core overwrites all of them, so they may hold anything.
        """

    def unmap_written(self, target: Any, view: memoryview, stream: Any) -> None:
        """Make later work on `stream` see what was written. Called once for each view."""


class PinnedHandle(Protocol):
    """One block of page-locked host memory."""

    @attribute
    def view(self) -> memoryview:
        """The bytes: flat, writable and 64-byte aligned."""

    def free(self) -> None:
        """Give the memory back. Called once, after all copies that use it have ended."""


class Pinning(Protocol):
    """Page-locks host memory, for copies that are fast and truly asynchronous."""

    @attribute
    def stage_from(self) -> int | None:
        """The size from which pageable memory moves faster through pinned chunks, or None."""

    def allocate(self, nbytes: int) -> PinnedHandle:
        """Allocate memory that every device of this backend can copy to and from.

        Raise MemoryError when no more can be locked.
        """


class Adoption(Protocol):
    """Wraps memory that someone else allocated, for `from_native` and for imports."""

    def adopt(self, buffer: Any, nbytes: int) -> StorageHandle:
        """Wrap a native buffer whose first `nbytes` will be used. The core never frees it.

        Raise TypeError or ValueError unless it is a buffer of this device, and IndexError if it is
        too small. The kind `cpu` receives a flat memoryview of bytes, which may be read-only.
        """

    def locate(self, handle: Any) -> tuple[Hashable, int]:
        """Return an address space, and the handle's first byte within it.

        The core uses this to check alignment, and to see that two handles overlap.
        """


class PeerCopy(Protocol):
    """Copies to this device from another device of the same backend."""

    def copy_peer(
        self,
        target: Any,
        offset: int,
        source: Any,
        source_offset: int,
        nbytes: int,
        stream: Any,
    ) -> NotImplementedType | None:
        """Copy on the target's `stream`, which already waits for earlier work on both ends."""


class DLPack(Protocol):
    """Exchanges memory that has plain addresses. Needs `Streams`, and `Adoption` of an address.

    Devices of DLPack's CUDA type also get the CUDA array interface.
    """

    @attribute
    def dl_device(self) -> tuple[int, int]:
        """DLPack's device type and device id."""

    def address(self, handle: Any) -> int:
        """Return the address of the handle's first byte."""

    def index_of(self, address: int) -> int:
        """Return which device of this backend holds `address`, or raise ValueError."""

    def stream_number(self, stream: Any) -> int:
        """Return the integer by which DLPack knows one of this device's streams."""

    def numbered_stream(self, number: int | None) -> Stream:
        """Wrap the stream that another library named, or raise ValueError. Never given -1."""


class StreamObjects(Protocol):
    """For `DLPack` where a stream is an object, such as a SYCL queue, and not an integer.

    These calls replace `stream_number` and `numbered_stream`, which may then be left out.
    """

    def stream_argument(self, stream: Any) -> object:
        """Return what to pass as `stream=` to another library's `__dlpack__`."""

    def named_stream(self, argument: Any) -> Stream:
        """Wrap what a consumer passed as `stream=`, or raise TypeError or ValueError.

        Never given -1. None names the default stream, unless the device has `HostWait`.
        """


class HostWait(Protocol):
    """For `DLPack` where the runtime has no default stream that all libraries share."""

    @attribute
    def wait_on_host(self) -> bool:
        """Whether an export to a consumer that names no stream first waits for our work."""


class CurrentDevice(Protocol):
    """For runtimes with a current device, on which other libraries order their exports."""

    def call_as_current(self, function: Callable[[], Any]) -> Any:
        """Return `function()`, called with this device current. Then restore the thread's own."""


class Fill(Protocol):
    """Repeats a pattern over a range."""

    def fill(
        self, target: Any, offset: int, nbytes: int, pattern: bytes, stream: Any
    ) -> NotImplementedType | None:
        """Fill with a pattern whose length, 1, 2, 4, 8 or 16, divides `offset` and `nbytes`."""


class Convert(Protocol):
    """Converts between dtypes on the device, to the same bits as NumPy's `astype`.

    It may have `dtypes`, a set of names, and is then given only pairs of those. Without it, it is
    given every dtype but the two fnuz types and float8_e8m0fnu, and none that the core gains.
    """

    def convert(
        self,
        target: Any,
        offset: int,
        dtype: str,
        source: Any,
        source_offset: int,
        source_dtype: str,
        count: int,
        stream: Any,
    ) -> NotImplementedType | None:
        """Convert `count` elements. The dtypes are two different names, such as "bfloat16".

        Each offset is a multiple of its item size, and the ranges never overlap.
        """


class StridedCopy(Protocol):
    """Copies on the device with strides on both ends, to pack a Tensor or write into one."""

    def copy_strided(
        self,
        target: Any,
        offset: int,
        strides: tuple[int, ...],
        source: Any,
        source_offset: int,
        source_strides: tuple[int, ...],
        itemsize: int,
        shape: tuple[int, ...],
        stream: Any,
    ) -> NotImplementedType | None:
        """Copy the elements whose first ones are at the two byte offsets, and no byte between them.

        `itemsize` is 1, 2, 4, 8 or 16 and divides both offsets. Strides count elements and may be
        negative, and the source's may be zero. There are 1 to 64 axes, each longer than 1. The two
        may be the same handle: no element of one overlaps the other's, but they may interleave.
        """


class BatchCopy(Protocol):
    """Copies many pieces of one size on the device in one call, such as the pages of a cache."""

    def copy_batch(
        self,
        target: Any,
        offsets: npt.NDArray[np.int64],
        source: Any,
        source_offsets: npt.NDArray[np.int64],
        nbytes: int,
        stream: Any,
    ) -> NotImplementedType | None:
        """Copy `nbytes` from each of `source_offsets` to the matching one of `offsets`.

        The arrays are flat, contiguous, equally long and not empty, and are valid only during the
        call. Offsets are bytes, with any alignment. No target piece overlaps any other piece.
        """


class Decode(Protocol):
    """Decodes quantized weights for a load. Only the kind `cpu` is asked, by many threads at once.

    Values are computed in float32 and rounded once to `dtype`. The buffers are flat bytes of just
    the size needed, and do not overlap. Decline every dtype and encoding that you do not know.
    """

    def decode_blocks(
        self, target: memoryview, dtype: str, source: memoryview, encoding: str
    ) -> NotImplementedType | None:
        """Decode whole blocks of a GGUF type, such as "Q4_K", to the bits of the gguf package."""

    def decode_scaled(
        self,
        target: memoryview,
        dtype: str,
        source: memoryview,
        encoding: str,
        scales: memoryview,
        shape: tuple[int, int],
        block: tuple[int, int],
        origin: tuple[int, int],
    ) -> NotImplementedType | None:
        """Multiply rows of codes by their scales. Each pair is (rows, columns).

        `encoding` is an fp8 dtype, or "float4_e2m1fn": two codes in a byte, the low nibble first,
        in rows of whole bytes. The codes have `shape`, and begin at `origin` within their first
        `block`. `scales` has a float32 for each block that they touch, in C order.
        """


class Compiler(Protocol):
    """Says whether the driver can build the kernels behind the fast paths."""

    def problem(self) -> str | None:
        """Return None if it can, or else one line with the cause and the cure.

        The answer never changes. It may take a trial build, so only `storage-core devices` asks.
        """

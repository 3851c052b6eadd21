# cython: binding=True
"""The `with` blocks in which a user's own code touches the memory."""

import numbers
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from storage_core._base.dtypes import NDArray
from storage_core._device.streams import StreamState
from storage_core._interop.arrays import to_array
from storage_core._interop.exportable import Exportable
from storage_core._memory.view import BYTE, StridedView, flat_view
from storage_core._placement.access import Access
from storage_core.errors import DeviceMismatchError, InvalidArgumentError


@dataclass(frozen=True)
class NativeView:
    """A Storage or a Tensor in the terms of its backend, valid inside its `with` block.

    Attributes:
        buffer: The whole allocation: a `cl.Buffer`, a CUDA address, or on cpu an array of bytes.
            An empty allocation on a device has None.
        byte_offset: Where the first element is in `buffer`.
        nbytes: The size of the elements.
        stream: Where to queue work, or None on a device without streams.
    """

    buffer: Any
    byte_offset: int
    nbytes: int
    stream: Any


class GuardedScope:
    """Holds an `Access` from `__enter__` to `__exit__`. A subclass says what the block is given."""

    __slots__ = ("_access", "_reads", "_timeout", "_writes")

    def __init__(
        self, reads: tuple[StridedView, ...], writes: tuple[StridedView, ...], timeout: float | None
    ) -> None:
        self._access: Access | None = None
        self._reads = reads
        self._writes = writes
        self._timeout = timeout

    def __enter__(self) -> Any:
        return self._open()

    def _open(self) -> Any:
        timeout = self._timeout
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
            raise InvalidArgumentError(
                f"timeout must be None or 0 or more seconds, not {timeout!r}."
            )
        if self._access is not None:
            raise InvalidArgumentError("This block is open already. Make another one.")
        access = Access(self._reads, self._writes)
        stream = self._choose_stream(access.views[0])
        for view in self._writes:
            view.require_writable()
        try:
            self._access = access
            access.begin_for_user(stream, timeout)
            return self._describe(stream)
        except BaseException:
            self._access = None
            access.end()
            raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        access = self._access
        if access is not None:
            access.end()
            self._access = None

    def __del__(self) -> None:
        """End a block that was dropped while open, as when Ctrl-C lands in `__exit__`."""
        access = self._access
        if access is not None:
            stream = access.stream
            access.end()
            # In a dead cycle a generator's `finally` may yet queue more, and then call `__exit__`.
            access.stream = stream

    def _choose_stream(self, first: StridedView) -> StreamState | None:
        raise NotImplementedError

    def _describe(self, stream: StreamState | None) -> Any:
        raise NotImplementedError


class ArrayScope(GuardedScope):
    """`reading` and `writing`."""

    __slots__ = ()

    def _choose_stream(self, first: StridedView) -> StreamState | None:
        first.require_host()
        return None

    def _describe(self, stream: StreamState | None) -> NDArray:
        return to_array(self._writes[0] if self._writes else self._reads[0].with_readonly(True))


class NativeScope(GuardedScope):
    """`native` for any number of views on one device."""

    __slots__ = ()

    def _choose_stream(self, first: StridedView) -> StreamState | None:
        first.require_values()
        return first.allocation.context.current_stream()

    def _describe(self, stream: StreamState | None) -> Any:
        native = None if stream is None else stream.native
        described = []
        for view in self._reads:
            described.append(_native_view(view, False, native))
        for view in self._writes:
            described.append(_native_view(view, True, native))
        return tuple(described)


class SingleNativeScope(NativeScope):
    """`native` for one view, which gives it without a tuple."""

    __slots__ = ()

    def _describe(self, stream: StreamState | None) -> Any:
        return NativeScope._describe(self, stream)[0]


def native(
    read: Sequence[Exportable] = (),
    write: Sequence[Exportable] = (),
    *,
    strided: bool = False,
    timeout: float | None = None,
) -> AbstractContextManager[tuple[NativeView, ...]]:
    """Guard all the buffers of a kernel for a `with` block, and give it their `NativeView`s.

    The views come in a tuple, those of `read` first. All guards are taken at once, so the order of
    the arguments cannot deadlock. Work queued on the views' stream inside the block is ordered with
    all other use of these bytes.

    Args:
        read: A list of the Storages and Tensors that the kernel reads, all on one device.
        write: Those that it writes. Bytes that are on both sides count as written.
        strided: Whether the kernel follows strides. If not, each Tensor must be contiguous.
        timeout: How many seconds to wait for another thread's guards before `BorrowError`.
    """
    reads, writes = _views_of(read, "read", strided), _views_of(write, "write", strided)
    views = reads + writes
    if not views:
        raise InvalidArgumentError("native needs a Storage or a Tensor in read or in write.")
    _require_one_device(views)
    return NativeScope(reads, writes, timeout)


def _views_of(members: Any, what: str, strided: bool) -> tuple[StridedView, ...]:
    if not isinstance(members, (list, tuple)):
        raise InvalidArgumentError(
            f"{what} must be a list or a tuple, not a {type(members).__name__}. Write {what}=[x]."
        )
    views = []
    for member in members:
        if not isinstance(member, Exportable):
            raise InvalidArgumentError(
                f"{what} must hold Storages and Tensors, not a {type(member).__name__}."
            )
        view = member._view
        require_launchable(view, strided)
        views.append(view)
    return tuple(views)


def _require_one_device(views: tuple[StridedView, ...]) -> None:
    first = views[0]
    for view in views:
        if view.allocation.context is not first.allocation.context:
            raise DeviceMismatchError(
                f"One launch is on one device, but these are on {first.allocation.context.device} "
                f"and {view.allocation.context.device}. Move one with to()."
            )


def require_launchable(view: StridedView, strided: bool) -> None:
    if not (view.is_contiguous or strided):
        raise InvalidArgumentError(
            f"Shape {view.shape} with strides {view.strides} is not contiguous. Pass its "
            "contiguous(), or strided=True if the kernel follows the strides."
        )


def array_scope(view: StridedView, write: bool, timeout: float | None) -> ArrayScope:
    return ArrayScope((), (view,), timeout) if write else ArrayScope((view,), (), timeout)


def native_scope(view: StridedView, write: bool, timeout: float | None) -> SingleNativeScope:
    if write:
        return SingleNativeScope((), (view,), timeout)
    return SingleNativeScope((view,), (), timeout)


def _native_view(view: StridedView, write: bool, stream: object) -> NativeView:
    allocation = view.allocation
    buffer: object
    if allocation.context.is_host:
        buffer = to_array(flat_view(allocation, 0, allocation.block.size, BYTE, not write))
    else:
        buffer = allocation.block.handle.native
    # A frozen dataclass takes several times as long to set its own fields.
    kind = NativeView
    result = kind.__new__(kind)
    fields = result.__dict__
    fields["buffer"] = buffer
    fields["byte_offset"] = view.start
    fields["nbytes"] = view.nbytes
    fields["stream"] = stream
    return result

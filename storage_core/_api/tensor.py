# cython: binding=True
"""Tensor: a shape and strides over a Storage. It does no arithmetic."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from copy import deepcopy
from typing import Any, Self

from storage_core._api import writes
from storage_core._api.array import BaseArray, UnsupportedOperationError, check_copy
from storage_core._api.scopes import NativeView, native_scope, require_launchable
from storage_core._api.storage import Storage, require_aligned, storage_of
from storage_core._base import cython, dtypes, layout
from storage_core._base.dtypes import DType, DTypeLike
from storage_core._base.indexing import as_axes, as_variadic_axes, complete_shape, permute, select
from storage_core._base.layout import Axes
from storage_core._base.sizes import as_integer
from storage_core._copy.operations import copy as copy_elements
from storage_core._copy.operations import duplicate
from storage_core._copy.routes import NON_BLOCKING
from storage_core._interop.data import import_data, release_on_error
from storage_core._interop.exportable import Exportable
from storage_core._memory.view import StridedView, packed_view, strided_view
from storage_core.errors import (
    CopyRequiredError,
    InvalidArgumentError,
    OutOfBoundsError,
    ShapeMismatchError,
)


@cython.cclass
class TensorFields(Exportable):
    """A Tensor's fields, which are a C struct once compiled. Tensor stays a plain class."""

    __slots__ = ("_base", "_requires_grad", "_storage")

    _base: StridedView  # Its extent is `storage`, which is made only when someone asks for it.
    _storage: Storage | None
    _requires_grad: bool


class Tensor(BaseArray, TensorFields):
    """An n-dimensional view of a Storage.

    Args:
        storage: The elements. The Tensor holds a view of its own.
        shape: The length of each axis.
        strides: The step of each axis in elements, which may be zero or negative. None is C order.
        offset: The index in `storage` of the first element.
        requires_grad: A flag for the library above, for floating and complex dtypes.
    """

    __slots__ = ()

    def __init__(
        self,
        storage: Storage,
        shape: Iterable[int] | int,
        strides: Iterable[int] | int | None = None,
        offset: int = 0,
        *,
        requires_grad: bool = False,
    ) -> None:
        if not isinstance(storage, Storage):
            raise InvalidArgumentError(
                f"A Tensor is built on a Storage, not a {type(storage).__name__}. Use astensor()."
            )
        lengths = as_axes(shape, "shape")
        steps = layout.c_strides(lengths) if strides is None else as_axes(strides, "strides")
        offset = as_integer(offset, "offset")
        _check_geometry(storage, lengths, steps, offset)
        check_gradient(storage.dtype, requires_grad)
        self._base, self._storage = storage._view, None
        self._view = storage._view.at(offset, lengths, steps)
        self._counter = storage._view.allocation.token()
        self._requires_grad = bool(requires_grad)

    def __repr__(self) -> str:
        gradient = ", requires_grad=True" if self._requires_grad else ""
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, device='{self.device}'{gradient})"

    @property
    def storage(self) -> Storage:
        """The flat elements, which may be more than the Tensor shows."""
        if self._storage is None:
            self._storage = storage_of(self._base.extent())
            self._counter = None  # A Tensor and its storage count as one holder.
        return self._storage

    @property
    def shape(self) -> Axes:
        """The length of each axis."""
        return self._view.shape

    @property
    def strides(self) -> Axes:
        """The step of each axis, in elements."""
        return self._view.strides

    @property
    def offset(self) -> int:
        """The index in `storage` of the first element."""
        return (self._view.start - self._base.low) // self._view.itemsize

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._view.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._view.size

    @property
    def requires_grad(self) -> bool:
        """Kept by views and copies, and dropped by conversion to an integer or bool."""
        return self._requires_grad

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements are packed in C order."""
        return self._view.is_contiguous

    @property
    def T(self) -> Tensor:
        """A view with all axes reversed."""
        view = self._view
        return _viewed(self, view.at(0, view.shape[::-1], view.strides[::-1]))

    @cython.locals(self=TensorFields)
    def __getitem__(self, key: object) -> Tensor:
        """Return a view, by NumPy's basic indexing: integers, slices, None and `...`."""
        view = self._view
        offset, shape, strides = select(view.get_shape(), view.strides, key)
        return _viewed(self, view.at(offset, shape, strides))

    def __len__(self) -> int:
        if not self._view.shape:
            raise UnsupportedOperationError(
                "A Tensor with no axes has no length. Use item() for its value."
            )
        return self._view.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        # Left to `__getitem__`, a Tensor with no axes would seem to be empty.
        if not self._view.shape:
            raise InvalidArgumentError("A Tensor with no axes has no rows. Use to_numpy().")
        return map(self.__getitem__, range(self._view.shape[0]))

    def __bool__(self) -> bool:
        raise InvalidArgumentError("A Tensor has no truth value. Test its size or to_numpy().")

    def __float__(self) -> float:
        return float(_real_number(self))

    def __int__(self) -> int:
        return int(_real_number(self))

    def __contains__(self, value: object) -> bool:
        raise InvalidArgumentError("A Tensor does not compare values. Search its to_numpy().")

    @cython.locals(self=TensorFields)
    def permute(self, *axes: int | Iterable[int]) -> Tensor:
        """Return a view whose axis `i` is this one's axis `axes[i]`."""
        view = self._view
        shape, strides = permute(view.get_shape(), view.strides, as_variadic_axes(axes, "axes"))
        return _viewed(self, view.at(0, shape, strides))

    @cython.locals(self=TensorFields)
    def reshape(self, *shape: int | Iterable[int], copy: bool | None = None) -> Tensor:
        """Return the elements in another shape, of which one length may be -1.

        `copy=None` gives a view where it can, True always copies, and False never does.
        """
        if copy is not None:
            check_copy(copy)
        view = self._view
        size = view.nbytes // view.itemsize
        wanted = complete_shape(as_variadic_axes(shape, "shape"), view.get_shape(), size)
        if not size:
            _check_size(wanted, layout.c_strides(wanted), view.dtype)
        if view.is_contiguous and not copy:
            packed = packed_view(
                view.allocation, view.start, size, view.dtype, wanted, view.readonly
            )
            return _viewed(self, packed)
        strides = None if copy else layout.reshaped_strides(view.shape, view.strides, wanted)
        if strides is not None:
            return _viewed(self, view.at(0, wanted, strides))
        if copy is not None and not copy:
            raise CopyRequiredError(
                f"Shape {view.shape} with strides {view.strides} has no view of shape {wanted}. "
                "Allow a copy."
            )
        packed = duplicate(view, view.allocation.context, view.dtype)
        return self._like(packed.at(0, wanted, layout.c_strides(wanted)))

    @cython.locals(self=TensorFields)
    def contiguous(self) -> Tensor:
        """Return `self` if it is contiguous, or else a packed copy made on its device."""
        return self if self._view.is_contiguous else self.clone()

    def view(self, dtype: DTypeLike | None = None) -> Tensor:
        """Return the same bytes, reinterpreted if `dtype` is given.

        Another item size needs a contiguous last axis, whose length it changes.
        """
        view = self._view
        wanted = view.dtype if dtype is None else dtypes.resolve(dtype)
        if wanted is view.dtype:
            return _viewed(self, view)
        shape, strides = layout.reinterpreted(
            view.shape, view.strides, view.itemsize, wanted.itemsize
        )
        require_aligned(view, wanted)
        return self._like(
            strided_view(view.allocation, view.start, wanted, shape, strides, view.readonly)
        )

    def broadcast_to(self, shape: Iterable[int] | int) -> Tensor:
        """Return a read-only view in `shape`, which repeats elements by NumPy's rule."""
        wanted = as_shape(shape, self.dtype)
        if len(wanted) < self.ndim:
            raise ShapeMismatchError(f"Shape {self.shape} has more axes than {wanted}.")
        view = writes.broadcast(self._view, wanted).with_readonly(True)
        return tensor_of(view, self._base.with_readonly(True), self._requires_grad)

    def item(self) -> Any:
        """Return the only element as a Python number, from any device."""
        if self.size != 1:
            raise ShapeMismatchError(
                f"item() needs one element, and shape {self.shape} has {self.size}."
            )
        return self.to_numpy().item()

    @release_on_error
    @cython.locals(self=TensorFields, source=StridedView)
    def copy_from(self, src: object, *, non_blocking: bool = False, convert: bool = False) -> None:
        """Overwrite this view's elements with `src`, and no byte between them.

        Args:
            src: Any data on any device, which is broadcast by NumPy's rule. If the two overlap,
                all of it is read first.
            non_blocking: Return while a copy from or to the host may still be running.
            convert: Accept another dtype, and convert it.
        """
        target = self._view
        target.require_writable()
        source = import_data(src, target.dtype)[0]
        if source.dtype is not target.dtype:
            writes.require_dtype(target, source, bool(convert))
        if source.get_shape() != target.get_shape():
            source = writes.broadcast(source, target.shape)
        copy_elements(target, source, NON_BLOCKING if non_blocking else 0)

    @release_on_error
    def take(self, indices: object, axis: int) -> Tensor:
        """Return a contiguous copy of some places of one axis, on this device, as `numpy.take`."""
        return self._like(writes.take(self._view, indices, axis))

    @release_on_error
    def put(
        self,
        indices: object,
        src: object,
        axis: int,
        *,
        source_indices: object = None,
        non_blocking: bool = False,
    ) -> None:
        """Overwrite some places of one axis, such as pages of a cache, in a few calls.

        Args:
            indices: The places to write, each at most once. Negative ones count from the end.
            src: Data on any device, of this dtype and of this shape on the other axes. It may be
                this Tensor: all of it is read before any is written.
            axis: The axis that the indices refer to.
            source_indices: The places of `src` to read. None means all of them, in order.
            non_blocking: Return while a copy from or to the host may still be running.
        """
        flags = NON_BLOCKING if non_blocking else 0
        writes.put(self._view, indices, src, axis, source_indices, flags)

    def native(
        self, *, write: bool, strided: bool = False, timeout: float | None = None
    ) -> AbstractContextManager[NativeView]:
        """Like `storage_core.native` for this Tensor alone, whose view the block is given."""
        require_launchable(self._view, strided)
        return native_scope(self._view, bool(write), timeout)

    def __copy__(self) -> Self:
        return self._as_own_class(_viewed(self, self._view), None)

    def __deepcopy__(self, memo: Any) -> Self:
        return self._as_own_class(self.clone(), memo)

    def _as_own_class(self, plain: Tensor, memo: dict[int, Any] | None) -> Self:
        """Give `plain` this one's class and a subclass's attributes, deep-copied with a `memo`."""
        result = Tensor.__new__(type(self))
        if memo is not None:
            memo[id(self)] = result
        state: Any = object.__getstate__(self)
        attributes, slots = state
        for name, value in {**slots, **(attributes or {})}.items():
            if name in _OWN_SLOTS:
                value = getattr(plain, name)
            elif memo is not None:
                value = deepcopy(value, memo)
            object.__setattr__(result, name, value)
        return result

    @cython.locals(self=TensorFields)
    def _like(self, view: StridedView) -> Tensor:
        return tensor_of(view, view, self._requires_grad and dtypes.is_differentiable(view.dtype))

    def _kind(self) -> tuple[object, ...]:
        return "tensor", self._requires_grad


_OWN_SLOTS = ("_base", "_counter", "_requires_grad", "_storage", "_view")


def tensor_of(view: StridedView, base: StridedView, requires_grad: bool) -> Tensor:
    """Make a Tensor of `view`, whose storage is the extent of `base`."""
    kind = Tensor  # Typed in the `.pxd` file, so that Cython allocates it directly.
    tensor = kind.__new__(kind)
    tensor._view = view
    tensor._counter = view.allocation.token()
    tensor._base = base
    tensor._storage = None
    tensor._requires_grad = requires_grad
    return tensor


def _viewed(tensor: Tensor, view: StridedView) -> Tensor:
    return tensor_of(view, tensor._base, tensor._requires_grad)


def _real_number(tensor: Tensor) -> Any:
    if tensor.shape or tensor.dtype.kind == "c":
        raise UnsupportedOperationError(
            f"float() and int() take a real Tensor with no axes, not {tensor!r}. "
            "Use item() or to_numpy()."
        )
    return tensor.item()


def as_shape(shape: Iterable[int] | int, dtype: DType) -> Axes:
    """Read the shape of a Tensor that is yet to be made."""
    lengths = as_axes(shape, "shape")
    if min(lengths, default=0) < 0:
        raise InvalidArgumentError(f"Shape {lengths} has a negative length.")
    _check_size(lengths, (), dtype)
    return lengths


def check_gradient(dtype: DType, requires_grad: bool) -> None:
    if requires_grad and not dtypes.is_differentiable(dtype):
        raise InvalidArgumentError(f"requires_grad needs a floating or complex dtype, not {dtype}.")


def _check_geometry(storage: Storage, shape: Axes, strides: Axes, offset: int) -> None:
    if min(shape, default=0) < 0:
        raise InvalidArgumentError(f"Shape {shape} has a negative length.")
    if len(strides) != len(shape):
        raise ShapeMismatchError(f"Shape {shape} needs {len(shape)} strides, not {strides}.")
    low, high = layout.extent(shape, strides)
    if offset + low < 0 or offset + high > len(storage):
        raise OutOfBoundsError(
            f"Shape {shape} with strides {strides} at offset {offset} needs elements "
            f"{offset + low} to {offset + high} of a storage of {len(storage)}."
        )
    _check_size(shape, strides, storage.dtype)


def _check_size(shape: Axes, strides: Axes, dtype: DType) -> None:
    """Zero strides and empty axes can describe more than any array could index."""
    largest = max(math.prod([length or 1 for length in shape]), max(map(abs, strides), default=0))
    if largest * dtype.itemsize > sys.maxsize:
        raise InvalidArgumentError(f"Shape {shape} with strides {strides} is too large to index.")

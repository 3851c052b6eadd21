"""Tensor: a shape and strides over a Storage. Geometry only, with no arithmetic."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any, Self

from storage_core import dtypes, indexing, layout, printing
from storage_core.device import Device
from storage_core.dtypes import DType
from storage_core.errors import (
    CopyRequiredError,
    InvalidArgumentError,
    OutOfBoundsError,
    ShapeMismatchError,
)
from storage_core.layout import Axes
from storage_core.memory.allocation import Allocation
from storage_core.memory.region import Region
from storage_core.movable import Movable, check_copy
from storage_core.sizes import as_integer
from storage_core.storage import Storage, window


class Tensor(Movable):
    """An n-dimensional view of a Storage.

    Args:
        storage: The elements. The Tensor holds a view of its own.
        shape: The length of each axis.
        strides: The step of each axis in elements, which may be zero or negative. None is C order.
        offset: The index in `storage` of the first element.
        requires_grad: A flag for the library above, for floating and complex dtypes.
    """

    __slots__ = ("__weakref__", "_offset", "_requires_grad", "_shape", "_storage", "_strides")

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
        lengths = indexing.as_axes(shape, "shape")
        steps = (
            layout.c_strides(lengths) if strides is None else indexing.as_axes(strides, "strides")
        )
        offset = as_integer(offset, "offset")
        _check_geometry(storage, lengths, steps, offset)
        check_gradient(storage.dtype, requires_grad)
        self._storage = storage.view()
        self._shape, self._strides, self._offset = lengths, steps, offset
        self._requires_grad = bool(requires_grad)

    def __repr__(self) -> str:
        gradient = ", requires_grad=True" if self._requires_grad else ""
        return f"Tensor(shape={self._shape}, dtype={self.dtype}, device='{self.device}'{gradient})"

    def __str__(self) -> str:
        """Show the values as NumPy does or, if they cannot be had at once, the `repr`."""
        return printing.values_text(self._region()) or repr(self)

    @property
    def storage(self) -> Storage:
        """The flat elements, which may be more than the Tensor shows."""
        return self._storage

    @property
    def shape(self) -> Axes:
        """The length of each axis."""
        return self._shape

    @property
    def strides(self) -> Axes:
        """The step of each axis, in elements."""
        return self._strides

    @property
    def offset(self) -> int:
        """The index in `storage` of the first element."""
        return self._offset

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._storage.dtype

    @property
    def device(self) -> Device:
        """Where the memory is."""
        return self._storage.device

    @property
    def requires_grad(self) -> bool:
        """Kept by views and copies, and dropped by conversion to an integer or bool."""
        return self._requires_grad

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements are packed in C order."""
        return layout.is_contiguous(self._shape, self._strides)

    @property
    def T(self) -> Tensor:
        """A view with all axes reversed."""
        return self._viewed(self._shape[::-1], self._strides[::-1])

    def __getitem__(self, key: object) -> Tensor:
        """Return a view, by NumPy's basic indexing: integers, slices, None and `...`."""
        offset, shape, strides = indexing.select(self._shape, self._strides, key)
        return self._viewed(shape, strides, offset)

    def __iter__(self) -> Iterator[Tensor]:
        # Left to `__getitem__`, a Tensor with no axes would seem to be empty.
        if not self._shape:
            raise InvalidArgumentError("A Tensor with no axes has no rows. Use to_numpy().")
        return map(self.__getitem__, range(self._shape[0]))

    def __bool__(self) -> bool:
        raise InvalidArgumentError("A Tensor has no truth value. Test its size or to_numpy().")

    def __contains__(self, value: object) -> bool:
        raise InvalidArgumentError("A Tensor does not compare values. Search its to_numpy().")

    def permute(self, *axes: int | Iterable[int]) -> Tensor:
        """Return a view whose axis `i` is this one's axis `axes[i]`."""
        order = indexing.permutation(indexing.as_variadic_axes(axes, "axes"), self.ndim)
        return self._viewed(
            tuple(self._shape[axis] for axis in order), tuple(self._strides[axis] for axis in order)
        )

    def reshape(self, *shape: int | Iterable[int], copy: bool | None = None) -> Tensor:
        """Return the elements in another shape, of which one length may be -1.

        `copy=None` gives a view where it can, True always copies, and False never does.
        """
        check_copy(copy)
        wanted = indexing.complete_shape(indexing.as_variadic_axes(shape, "shape"), self._shape)
        _check_size(wanted, layout.c_strides(wanted), self.dtype)
        strides = None if copy else layout.reshaped_strides(self._shape, self._strides, wanted)
        if strides is not None:
            return self._viewed(wanted, strides)
        if copy is not None and not copy:
            raise CopyRequiredError(
                f"Shape {self._shape} with strides {self._strides} has no view of shape {wanted}. "
                "Allow a copy."
            )
        return self.clone()._viewed(wanted, layout.c_strides(wanted))

    def contiguous(self) -> Tensor:
        """Return `self` if it is contiguous, or else a packed copy made on its device."""
        return self if self.is_contiguous else self.clone()

    def __copy__(self) -> Self:
        return self._as_own_class(self._viewed(self._shape, self._strides), None)

    def __deepcopy__(self, memo: Any) -> Self:
        return self._as_own_class(self.clone(), memo)

    def _as_own_class(self, plain: Tensor, memo: dict[int, Any] | None) -> Self:
        """Give `plain` this one's class and a subclass's attributes, deep-copied with a `memo`."""
        result = object.__new__(type(self))
        if memo is not None:
            memo[id(self)] = result
        state: Any = object.__getstate__(self)
        attributes, slots = state
        for name, value in {**slots, **(attributes or {})}.items():
            if name in Tensor.__slots__:
                value = getattr(plain, name)
            elif memo is not None:
                value = deepcopy(value, memo)
            object.__setattr__(result, name, value)
        return result

    def _viewed(self, shape: Axes, strides: Axes, offset: int = 0) -> Tensor:
        storage = self._storage.view()
        return _assemble(storage, shape, strides, self._offset + offset, self._requires_grad)

    def _region(self) -> Region:
        return self._storage._region().at(self._offset, self._shape, self._strides)

    def _like(self, allocation: Allocation, dtype: DType) -> Tensor:
        region = Region(allocation, 0, dtype, self._shape, layout.c_strides(self._shape))
        return tensor_of(region, self._requires_grad and dtypes.is_differentiable(dtype))


def tensor_of(region: Region, requires_grad: bool = False) -> Tensor:
    """Make a Tensor whose storage is the extent of `region`."""
    allocation, start, nbytes = region.extent()
    itemsize = region.dtype.itemsize
    storage = window(allocation, start, nbytes // itemsize, region.dtype, region.readonly)
    offset = (region.start - start) // itemsize
    return _assemble(storage, region.shape, region.strides, offset, requires_grad)


def check_gradient(dtype: DType, requires_grad: bool) -> None:
    if requires_grad and not dtypes.is_differentiable(dtype):
        raise InvalidArgumentError(f"requires_grad needs a floating or complex dtype, not {dtype}.")


def _assemble(
    storage: Storage, shape: Axes, strides: Axes, offset: int, requires_grad: bool
) -> Tensor:
    tensor = object.__new__(Tensor)
    tensor._storage, tensor._requires_grad = storage, requires_grad
    tensor._shape, tensor._strides, tensor._offset = shape, strides, offset
    return tensor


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
    largest = max([math.prod(length or 1 for length in shape), *map(abs, strides)])
    if largest * dtype.itemsize > sys.maxsize:
        raise InvalidArgumentError(f"Shape {shape} with strides {strides} is too large to index.")

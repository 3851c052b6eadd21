"""A torch tensor whose bytes are one of our allocations, which may be spilled between operations.

Only a running operation holds the memory in place. A view of a lazy tensor is lazy too, and the
allocation counts as written only after an operation that writes to it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.dlpack import from_dlpack

from storage_core._api.creation import astensor
from storage_core._api.storage import Storage, storage_of
from storage_core._api.tensor import Tensor
from storage_core._base import layout
from storage_core._base.sizes import MIB, format_bytes
from storage_core._copy import staging
from storage_core._memory.pool import UNLIMITED
from storage_core._placement.spilling import obstacle_to, track
from storage_core._placement.tiers import tiers
from storage_core.errors import InvalidArgumentError, OutOfMemoryError
from storage_core.torch._names import our_dtype, torch_device, torch_dtype

_aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_NO_ADDRESS = (
    "A lazy tensor has no fixed address. Use its clone(), or torch.from_dlpack() of it, which "
    "holds it in memory."
)


def as_torch(tensor: Tensor, lazy: bool = False) -> torch.Tensor:
    """Return a torch tensor on the same memory."""
    if tensor.device.kind == "meta" or not tensor.size:
        device = torch_device(tensor.device)
        return torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device=device)
    return _lazy(tensor) if lazy else from_dlpack(tensor)


class _Bytes(NamedTuple):
    """What a lazy tensor shares with its views."""

    writable: Storage
    readonly: Storage
    device: torch.device


def _lazy(tensor: Tensor) -> LazyTensor:
    storage = tensor.storage.view("uint8")
    memory = _Bytes(
        storage, storage_of(storage._view.with_readonly(True)), torch_device(tensor.device)
    )
    whole = torch.empty(len(tensor.storage), dtype=torch_dtype(tensor.dtype), device="meta")
    return LazyTensor(memory, whole.as_strided(tensor.shape, tensor.strides, tensor.offset))


class LazyTensor(torch.Tensor):
    """The elements of `memory` that `stand_in`, a tensor on meta, describes."""

    _memory: _Bytes
    _stand_in: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, memory: _Bytes, stand_in: torch.Tensor) -> LazyTensor:
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            stand_in.shape,
            stand_in.stride(),
            stand_in.storage_offset(),
            dtype=stand_in.dtype,
            device=memory.device,
        )
        self._memory, self._stand_in = memory, stand_in
        _copy_signs(self, stand_in)
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _runner(func)(args, kwargs or {})

    def _as_storage_core(self) -> Tensor:
        """Return our own Tensor of these elements. The core imports a lazy tensor by this."""
        if self.is_conj() or self.is_neg():
            raise InvalidArgumentError("Call resolve_conj() or resolve_neg() on this view first.")
        storage = self._memory.writable.view(our_dtype(self.dtype))
        return Tensor(storage, self.shape, self.stride(), int(self.storage_offset()))

    # torch does the rest without asking `__torch_dispatch__`.

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        new = _lazy(astensor(value))
        torch._C.TensorBase.data.__set__(self, new)  # type: ignore[attr-defined]
        self._memory, self._stand_in = new._memory, new._stand_in

    def data_ptr(self) -> int:
        raise InvalidArgumentError(_NO_ADDRESS)

    def share_memory_(self) -> LazyTensor:
        raise InvalidArgumentError(_NO_ADDRESS)

    def numpy(self, *, force: bool = False) -> Any:
        ours = self._as_storage_core()
        return ours.to_numpy() if force else ours.numpy()

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self._as_storage_core().__dlpack__(**options)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __format__(self, spec: str) -> str:
        return format(repr(self) if self.dim() else self.item(), spec)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def _may_take_data(tensor: torch.Tensor, data: torch.Tensor) -> Any:
    """Have torch refuse `ordinary.data = lazy`, after which it would read a null pointer."""
    if type(data) is LazyTensor and type(tensor) is not LazyTensor:
        return False
    return _aten._has_compatible_shallow_copy_type.default._op_dk(_COMPOSITE, tensor, data)


# Only calls with a Python subclass or mode have this key.
_kernels: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
_kernels.impl("_has_compatible_shallow_copy_type", _may_take_data, "PythonTLSSnapshot")


def _copy_signs(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """torch holds a change of sign as a flag of the view."""
    if like.is_conj() or like.is_neg():
        torch._C._set_conj(tensor, like.is_conj())
        torch._C._set_neg(tensor, like.is_neg())


@functools.cache
def _runner(func: Any) -> Callable[[Any, Any], Any]:
    """Return how to run one of torch's operations, given its arguments and keywords."""
    if torch.Tag.inplace_view in func.tags:
        raise InvalidArgumentError(
            f"{func} would change the shape or memory of a lazy tensor in place. Use its clone()."
        )
    if func.is_view and func.has_kernel_for_dispatch_key(_COMPOSITE):
        # Such as `reshape` and `to`, which turn out to be a view or a copy.
        return lambda args, kwargs: func._op_dk(_COMPOSITE, *args, **kwargs)
    if func.is_view:
        return functools.partial(_view, func)
    # The schema's own marks miss the statistics that a batch norm updates.
    schema, names = torch._C._SchemaInfo(func._schema), [a.name for a in func._schema.arguments]
    written = {key for pair in enumerate(names) if schema.is_mutable(pair[1]) for key in pair}
    return functools.partial(_embed if func is _aten.embedding.default else _run, func, written)


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    base = args[0]
    if torch.is_inference_mode_enabled() != base.is_inference():  # A view is what its base is.
        with torch.inference_mode(base.is_inference()):
            return _view(func, args, kwargs)
    result = func(base._stand_in, *args[1:], **kwargs)
    if isinstance(result, torch.Tensor):
        return LazyTensor(base._memory, result)
    return [LazyTensor(base._memory, each) for each in result]


def _embed(func: Any, written: set[Any], args: Any, kwargs: Any) -> Any:
    """Read only the rows that are looked up, if the table is not in memory."""
    table, indices = args[:2]
    if (
        type(table) is LazyTensor
        and type(indices) is torch.Tensor
        and table.dim() == 2
        and _may_stay_away(table._memory)
        and indices.dtype in (torch.int32, torch.int64)
        and 0 < indices.numel() < len(table)
    ):
        rows = indices.cpu().numpy().reshape(-1)
        if rows.min() >= 0 and rows.max() < len(table):  # If not, torch raises its own error.
            found = table._as_storage_core().take(rows, 0)
            return from_dlpack(found.reshape(*indices.shape, -1)).clone()
    return _run(func, written, args, kwargs)


def _may_stay_away(memory: _Bytes) -> bool:
    """With no limit, the first use of any part of a tensor brings all of it back for good."""
    storage = memory.readonly
    return storage.is_spilled and tiers[storage._view.allocation.context].limit != UNLIMITED


class _Loan(NamedTuple):
    """An ordinary tensor in place of a lazy one, whose storage begins at byte `start` of that's."""

    lazy: LazyTensor
    plain: torch.Tensor
    start: int


def _run(func: Any, written: set[Any], args: Any, kwargs: Any) -> Any:
    loans: list[_Loan] = []
    try:
        try:
            given = [_lend(value, place in written, loans) for place, value in enumerate(args)]
            named = {key: _lend(value, key in written, loans) for key, value in kwargs.items()}
        except OutOfMemoryError as error:
            loans.clear()
            raise _with_figure(error, func, (args, kwargs)) from None
        return _take_back(func(*given, **named), loans)
    finally:
        given, named, loans[:] = [], {}, []  # An error's traceback must not hold the memory.


def _lend(value: Any, write: bool, loans: list[_Loan]) -> Any:
    if type(value) in (list, tuple):
        return [_lend(each, write, loans) for each in value]
    if type(value) is not LazyTensor:
        return value
    memory, like, start = value._memory, value._stand_in, 0
    storage = memory.writable if write else memory.readonly
    shape, strides, offset = like.shape, like.stride(), int(like.storage_offset())
    if not write and 2 * like.nbytes <= storage.nbytes and _may_stay_away(memory):
        nbytes = layout.extent(shape, strides)[1] * like.itemsize
        if 0 < 2 * nbytes <= storage.nbytes:  # Such as one expert of many.
            start, offset = offset * like.itemsize, 0
            storage = storage.slice(start, nbytes).clone()
    # On a card torch must ask, which orders its current stream after the upload.
    export = storage.__dlpack__(max_version=(1, 0)) if storage.is_cpu else storage
    plain = from_dlpack(export).view(like.dtype).as_strided(shape, strides, offset)
    _copy_signs(plain, like)
    loans.append(_Loan(value, plain, start))
    return plain


def _take_back(result: Any, loans: list[_Loan]) -> Any:
    """Make lazy again whatever an operation returns of the memory that it was lent."""
    if type(result) in (list, tuple):
        return type(result)([_take_back(each, loans) for each in result])
    for lazy, plain, start in loans if isinstance(result, torch.Tensor) else ():
        if result is plain:
            if plain.shape != lazy.shape:
                raise InvalidArgumentError("A lazy tensor cannot be resized to serve as `out`.")
            return lazy
        if torch._C._is_alias_of(result, plain):  # type: ignore[attr-defined]
            offset = result.storage_offset() + start // result.itemsize
            return lazy.as_strided(result.shape, result.stride(), offset)
    return result


def _with_figure(error: OutOfMemoryError, func: Any, arguments: Any) -> OutOfMemoryError:
    """Say what limit holds an operation's lazy tensors, beside all that cannot be spilled."""
    values = torch.utils._pytree.tree_leaves(arguments)
    operands = {v._memory.readonly._view.allocation for v in values if type(v) is LazyTensor}
    tier = tiers[next(iter(operands)).context]
    fixed = set(filter(obstacle_to, tier.allocations()))
    needed = sum([track(allocation).counted for allocation in operands | fixed])
    if tier.context.is_host:  # A conversion passes through staging memory.
        needed += min(needed // staging.MOST_CHUNKS, 2 * staging.CHUNK_BYTES)
    if tier.back_up is None or needed <= tier.limit:
        return error
    return OutOfMemoryError(
        f"{func} needs its weights in memory at once, and {tier.context.device} has a limit of "
        f"{format_bytes(tier.limit)}. A limit of {math.ceil(needed / MIB)} MiB would do."
    )

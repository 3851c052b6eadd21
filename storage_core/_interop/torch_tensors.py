"""Makes a torch tensor safe to import, without importing torch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

from storage_core._base import layout
from storage_core._base.locks import lock
from storage_core.errors import InvalidArgumentError, OutOfBoundsError


def is_tensor(data: object) -> bool:
    return isinstance(data, getattr(sys.modules.get("torch"), "Tensor", ()))


class Hold:
    """Keeps the memory that a tensor has now, whatever becomes of the tensor and its storage.

    Attributes:
        tensor: One of our own on that memory, out of reach of `module.half()`, `tensor.data = ...`
            and `set_()`. It also needs no gradient, which DLPack would refuse.
    """

    __slots__ = ("_loan", "_storage", "tensor")

    def __init__(self, tensor: Any) -> None:
        self._loan: _Loan | None = None
        try:
            self.tensor = tensor.detach()
        except (RuntimeError, TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"The {type(tensor).__name__} has no values: {error}"
            ) from error
        try:
            self._storage = storage = self.tensor.untyped_storage()
            can_lend = storage.device.type != "meta" and hasattr(storage, "_swap_data_ptr_")
            address = storage.data_ptr() if can_lend else 0
        except RuntimeError:
            return  # It has no memory of its own.
        # torch never moves the host memory that it shares, and would not know it behind a window.
        if address and not (storage.device.type == "cpu" and storage.is_shared()):
            with lock:
                loan = getattr(storage, "_storage_core_loan", None)
                if loan is None or (loan.address, loan.nbytes) != (address, storage.nbytes()):
                    loan = storage._storage_core_loan = _Loan(storage, address)
                self._loan = loan
                loan.holds += 1
                if loan.holds == 1:
                    loan.swap(storage)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, a thread that was stopped may have the lock.
        if (loan := self._loan) is not None and not is_finalizing():
            with lock:
                loan.holds -= 1
                if not loan.holds:
                    loan.swap(self._storage)
                    if self._storage.data_ptr() != loan.address:
                        loan.address, loan.spare = 0, None  # torch has moved on.


class _Loan:
    """The bytes of a torch storage, which `share_memory_` and `resize_` would free beneath us.

    While any `Hold` lasts, `spare` owns them and the storage is a window on them, which cannot be
    resized and frees nothing. The storage refers to its loan, so the window never dangles.
    """

    __slots__ = ("address", "holds", "nbytes", "spare")

    def __init__(self, storage: Any, address: int) -> None:
        self.address, self.nbytes, self.holds = address, storage.nbytes(), 0
        window = sys.modules["torch"]._C._construct_storage_from_data_pointer
        self.spare = window(address, storage.device, self.nbytes)

    def swap(self, storage: Any) -> None:
        """Exchange the owner and the window, unless the storage has other memory by now."""
        if storage.data_ptr() == self.address:
            storage._swap_data_ptr_(self.spare)
            if self.spare.data_ptr() != self.address:  # A queue's thread has just shared it.
                storage._swap_data_ptr_(self.spare)


def mark_written(targets: Iterable[object]) -> None:
    """Make autograd refuse a backward pass that needs the old values of any of the tensors."""
    for tensor in filter(is_tensor, targets):
        sys.modules["torch"].autograd.graph.increment_version(tensor)


def require_memory(tensor: Any) -> None:
    """Raise unless the tensor's elements lie in its storage, which torch's export never checks."""
    if tensor.is_meta or str(tensor.layout) != "torch.strided" or not tensor.numel():
        return  # torch's export refuses the first two in its own words.
    try:
        storage = tensor.untyped_storage()
        nbytes = storage.nbytes()
        has_memory = storage.device.type != "meta" and (not nbytes or storage.data_ptr())
        end = tensor.storage_offset() + layout.extent(tuple(tensor.shape), tensor.stride())[1]
    except RuntimeError:
        has_memory = False
    if not has_memory:
        raise InvalidArgumentError(
            f"The {type(tensor).__name__} has no memory of its own. Pass a plain tensor, such as "
            "a DTensor's to_local() or full_tensor()."
        )
    if end * tensor.element_size() > nbytes:
        raise OutOfBoundsError(
            f"The {type(tensor).__name__} needs {end * tensor.element_size()} bytes, but its "
            f"storage has been resized to {nbytes}. Gather or restore its values first."
        )

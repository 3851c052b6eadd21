"""The globals that a torch file may name, each rebuilt as a description or a plain value."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from storage_core._base import dtypes
from storage_core._checkpoint.formats.unpickling import Global, Stateful, as_key

# Dtypes of torch that we cannot hold, and their sizes. Such a tensor never blocks the others.
FOREIGN_DTYPES = {
    "complex32": 4,
    "bits16": 2,
    **dict.fromkeys(("float4_e2m1fn_x2", "bits8", "bits1x8", "bits2x4", "bits4x2"), 1),
}
_STORAGE_DTYPES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_STORAGE_CLASSES = {
    f"{module}.{kind}Storage": dtype
    for module in ("torch", "torch.cuda")
    for kind, dtype in _STORAGE_DTYPES.items()
} | {"torch.storage.UntypedStorage": "uint8", "torch.UntypedStorage": "uint8"}
_DTYPES = {f"torch.{name}": name for name in (*dtypes.NAMES, *FOREIGN_DTYPES)}


@dataclass(frozen=True, eq=False, slots=True)
class StoredStorage:
    """Bytes that lie elsewhere in the file, under `key`."""

    key: str
    dtype: str
    count: int

    @property
    def nbytes(self) -> int:
        return self.count * dtypes.resolve(self.dtype).itemsize


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class StoredTensor:
    """A view of a storage, as the pickle gives it. Its geometry is not yet checked."""

    storage: StoredStorage
    dtype: str
    offset: Any
    shape: Any
    strides: Any
    flags: Any = None


def _items(value: Any) -> Any:
    """Require a list or tuple. A long string is cheap to store, and dear to take apart."""
    if type(value) not in (list, tuple):
        raise ValueError(f"it has a {type(value).__name__} in place of a list")
    return value


def storage_of(identity: Any) -> StoredStorage:
    """Read a persistent id."""
    kind, storage_class, key, _, count, *view = _items(identity)
    if kind != "storage" or type(key) is not str or type(count) is not int or count < 0:
        raise ValueError("a persistent id is not that of a storage")
    if view not in ([], [None]):
        raise ValueError("it has a view of a storage, from before torch 0.4")
    return StoredStorage(key, _STORAGE_CLASSES[storage_class.name], count)


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> StoredTensor:
    """After the geometry come requires_grad, the hooks, and flags such as `conj`."""
    if type(storage) is not StoredStorage:
        raise ValueError("a tensor has no storage")
    return StoredTensor(storage, storage.dtype, offset, shape, strides, *rest[2:3])


def _tensor_with_dtype(*arguments: Any) -> StoredTensor:
    tensor, dtype = _tensor(*arguments[:4]), _DTYPES[arguments[6].name]
    geometry = tensor.offset, tensor.shape, tensor.strides
    return StoredTensor(tensor.storage, dtype, *geometry, *arguments[7:8])


def _parameter(tensor: Any, *_: Any) -> Any:
    return tensor


def _tensor_with_attributes(rebuild: Any, _class: Any, arguments: Any, _state: Any) -> Any:
    if rebuild.call not in (_tensor, _tensor_with_dtype) or len(arguments) > 8:
        raise ValueError("a tensor has no storage")
    return rebuild.call(*arguments)


def _dict(items: Any = ()) -> dict[Any, Any]:
    return {as_key(key): value for key, value in (items.items() if type(items) is dict else items)}


def _bytes(data: Any = b"", encoding: Any = None) -> bytes:
    if type(data) is bytes:
        return data
    if encoding not in ("latin1", "latin-1"):
        raise ValueError("bytes are not in Latin-1")
    return str.encode(data, "latin-1")


def _size(lengths: Any) -> tuple[int, ...]:
    return tuple(map(int.__index__, _items(lengths)))


def _device(kind: Any, index: Any = None) -> str:
    return str.__str__(kind) if index is None else f"{str.__str__(kind)}:{int.__index__(index)}"


class _NumpyDType(Stateful):
    def __init__(self, code: Any, *_: Any) -> None:
        if not re.fullmatch(r"[biufcSU]\d{1,6}", code):
            raise ValueError("a NumPy scalar is not a number or a string")
        self.code = code


def _numpy_scalar(dtype: Any, data: Any) -> Any:
    if type(data) is str:
        data = data.encode("utf-8", "surrogateescape")
    stored = np.dtype(dtype.code).newbyteorder(">" if dtype.state[1] == ">" else "<")
    if type(data) is not bytes or len(data) != stored.itemsize:
        raise ValueError("a NumPy scalar has the wrong size")
    if stored.kind == "U":
        return data.decode("utf-32-be" if dtype.state[1] == ">" else "utf-32-le").rstrip("\0")
    value = np.frombuffer(data, stored)[0].item() if data else b""
    if isinstance(value, np.inexact):  # Python has no long double, so `item` leaves it alone.
        return complex(value) if stored.kind == "c" else float(value)
    return value


_CALLS: dict[str, Callable[..., object]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    "torch.Size": _size,
    "torch.device": _device,
    "collections.OrderedDict": _dict,
    "collections.Counter": _dict,
    "builtins.set": lambda items=(): set(map(as_key, _items(items))),
    "builtins.frozenset": lambda items=(): frozenset(map(as_key, _items(items))),
    "builtins.complex": lambda real, imaginary: complex(real, imaginary),
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda *arguments: bytearray(_bytes(*arguments)),
    "_codecs.encode": _bytes,
    "numpy.dtype": _NumpyDType,
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
}
_NAMES = (*_STORAGE_CLASSES, *_DTYPES, "torch.Tensor", "torch.nn.parameter.Parameter")
GLOBALS = {name: Global(name, _CALLS.get(name)) for name in (*_CALLS, *_NAMES)}

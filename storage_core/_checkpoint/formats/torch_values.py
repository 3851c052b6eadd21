"""The globals that a torch file may name, each rebuilt as a description or a plain value."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from storage_core._base import dtypes, layout
from storage_core._checkpoint.formats.entries import are_sizes
from storage_core._checkpoint.formats.unpickling import Global, Opaque, StatefulDict, as_key

# The dtypes of torch that we cannot hold take one byte, but for these.
_FOREIGN_SIZES = {"complex32": 4, "qint32": 4, "bits16": 2}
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
    **{kind: kind.lower() for kind in ("QInt8", "QUInt8", "QInt32", "QUInt4x2", "QUInt2x4")},
}
_STORAGE_CLASSES = {
    f"{module}.{kind}Storage": dtype
    for module in ("torch", "torch.cuda")
    for kind, dtype in _STORAGE_DTYPES.items()
} | {"torch.storage.UntypedStorage": "uint8", "torch.UntypedStorage": "uint8"}
_FOREIGN = ("qint8", "quint8", "quint4x2", "quint2x4", "float4_e2m1fn_x2", *_FOREIGN_SIZES)
_DTYPES = [f"torch.{name}" for name in (*dtypes.NAMES, *_FOREIGN)]
_NUMPY_CODE = re.compile(r"b1|[iu][1248]|f[248]|f16|c8|c16|c32|[SU]\d{1,8}")
_ARRAYS = {
    f"numpy.{core}.{function}"
    for core in ("core", "_core")
    for function in ("multiarray._reconstruct", "numeric._frombuffer")
}


@functools.lru_cache(64)
def itemsize_of(dtype: str) -> int:
    return dtypes.resolve(dtype).itemsize if dtype in dtypes.NAMES else _FOREIGN_SIZES.get(dtype, 1)


def _dtype(value: Any) -> str:
    """Any name will do, so that a dtype of some later torch blocks no other tensor."""
    if not re.fullmatch(r"torch\.[a-z0-9_]{1,40}", value.name):
        raise ValueError("a tensor has no dtype")
    return str.removeprefix(value.name, "torch.")


@dataclass(frozen=True, eq=False, slots=True)
class StoredStorage:
    """Bytes that lie elsewhere in the file, under `key`."""

    key: str
    dtype: str
    count: int

    @property
    def nbytes(self) -> int:
        return self.count * itemsize_of(self.dtype)


@dataclass(eq=False, slots=True, repr=False)  # A frozen one is slow to make, and there are many.
class StoredTensor:
    """A view of a storage, as the pickle gives it. Its geometry is not yet checked.

    Attributes:
        storage: The bytes themselves, if they lie in the pickle. None if we cannot read them.
        encoding: Why we cannot, such as "sparse_coo".
        attributes: What was set on the tensor, which may hold other tensors.
    """

    storage: StoredStorage | bytes | bytearray | None
    dtype: str
    offset: Any
    shape: Any
    strides: Any
    flags: Any = None
    encoding: str | None = None
    attributes: Any = None
    is_big_endian: bool = False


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
    tensor, dtype = _tensor(*arguments[:4]), _dtype(arguments[6])
    geometry = tensor.offset, tensor.shape, tensor.strides
    return StoredTensor(tensor.storage, dtype, *geometry, *arguments[7:8])


def _unreadable(encoding: str, dtype: str, shape: Any) -> StoredTensor:
    return StoredTensor(None, dtype, 0, shape, None, encoding=encoding)


def _quantized(storage: Any, _offset: Any, shape: Any, *_: Any) -> StoredTensor:
    return _unreadable(storage.dtype, storage.dtype, shape)


def _meta(dtype: Any, shape: Any, *_: Any) -> StoredTensor:
    return _unreadable("meta", _dtype(dtype), shape)


def _sparse(sparse_layout: Any, parts: Any) -> StoredTensor:
    if not re.fullmatch(r"torch\.sparse_[a-z]{3}", sparse_layout):
        raise ValueError("a sparse tensor has no layout")
    values, shape = parts[1:3] if sparse_layout == "torch.sparse_coo" else parts[2:4]
    return _unreadable(sparse_layout.removeprefix("torch."), values.dtype, shape)


def _from_device(data: Any, dtype: Any, *_: Any) -> StoredTensor:
    """XLA and its like save a tensor as one on the cpu, or else as a NumPy array."""
    tensor, wanted = as_tensor(data), _dtype(dtype)
    if tensor is None:
        raise ValueError("a tensor has no storage")
    if tensor.dtype == wanted:
        return tensor
    # NumPy has no bfloat16, so that was widened to float32. The upper halves are the values.
    if (tensor.dtype, wanted) != ("float32", "bfloat16") or type(data) is not Opaque:
        return _unreadable(f"{wanted} as {tensor.dtype}", wanted, tensor.shape)
    strides = tuple(2 * stride for stride in tensor.strides)
    offset = int(not tensor.is_big_endian)
    return dataclasses.replace(tensor, dtype=wanted, offset=offset, strides=strides)


def _parameter(
    tensor: Any, _requires_grad: Any = None, _hooks: Any = None, state: Any = None
) -> Any:
    if state is None or type(tensor) is not StoredTensor:
        return tensor
    return dataclasses.replace(tensor, attributes=state)


def _subclass(rebuild: Any, kind: Any, arguments: Any, state: Any) -> Any:
    """One that wraps other tensors, as DTensor does, is an object with those as attributes."""
    if getattr(rebuild, "call", None) not in _TENSORS.values():
        return Opaque(kind.name, tuple(_items(arguments)[:16]), state)
    return dataclasses.replace(rebuild.call(*_items(arguments)[:16]), attributes=state)


def _dict(items: Any = ()) -> StatefulDict:
    if type(items) is tuple and not items:  # Each tensor has an empty one, for its hooks.
        return StatefulDict()
    pairs = items.items() if isinstance(items, dict) else items
    return StatefulDict({as_key(key): value for key, value in pairs})


def _instance(kind: Any, _base: Any, contents: Any) -> Opaque:
    return Opaque(kind.name, () if contents is None else (contents,))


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


def _numpy_dtype(value: Any) -> Any:
    """Return the dtype that an object describes, if it is one of numbers or strings."""
    if type(value) is not Opaque or value.name != "numpy.dtype" or not value.args:
        return None
    code, state = value.args[0], value.state
    if type(code) is Opaque and (name := code.name.removeprefix("ml_dtypes.")) in dtypes.NAMES:
        return dtypes.resolve(name)
    if type(code) is not str or not _NUMPY_CODE.fullmatch(code):
        return None
    return np.dtype(code).newbyteorder(">" if type(state) is tuple and ">" in state[1:2] else "<")


def as_tensor(value: Any, to_bytes: Callable[[str], bytes] | None = None) -> StoredTensor | None:
    """Describe a tensor, a bare storage, or a NumPy array of a dtype that we have.

    An array from Python 2 has its bytes as text, and needs `to_bytes`.
    """
    order: Any
    match value:
        case StoredTensor():
            return value
        case StoredStorage():
            return StoredTensor(value, value.dtype, 0, (value.count,), (1,))
        case Opaque(name=name, state=(1, shape, code, is_fortran, data)) if name in _ARRAYS:
            order = "F" if is_fortran else "C"
        case Opaque(name=name, args=(data, code, shape, order, *_)) if name in _ARRAYS:
            order = value.args[4] if order == "K" and value.args[4:5] else order
        case _:
            return None
    dtype = _numpy_dtype(code)
    if dtype is None or dtype.name not in dtypes.NAMES or not are_sizes(shape, layout.MAX_AXES):
        return None
    if type(data) is str and to_bytes:
        data = to_bytes(data)
    if type(data) not in (bytes, bytearray) or len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError("a NumPy array does not have the bytes that its shape needs")
    axes = list(range(len(shape)))
    if order == "F":
        shape, order = shape[::-1], axes[::-1]
    elif order == "C":
        order = axes
    if not are_sizes(order, len(axes)) or sorted(order) != axes:
        raise ValueError("a NumPy array has no order")
    packed = layout.c_strides(tuple(shape))
    shape, strides = [shape[axis] for axis in order], [packed[axis] for axis in order]
    return StoredTensor(data, dtype.name, 0, shape, strides, is_big_endian=dtype.byteorder == ">")


def _numpy_scalar(dtype: Any, data: Any = b"") -> Any:
    if (stored := _numpy_dtype(dtype)) is None:
        return Opaque("numpy.generic", (dtype, data))
    if type(data) is str:
        data = data.encode("utf-8", "surrogateescape")
    if type(data) is not bytes or len(data) != stored.itemsize:
        raise ValueError("a NumPy scalar has the wrong size")
    if stored.kind == "U":
        codec = "utf-32-be" if stored.byteorder == ">" else "utf-32-le"
        return data.decode(codec, "surrogatepass").rstrip("\0")
    value = np.frombuffer(data, stored)[0].item() if data else b""
    if isinstance(value, np.inexact):  # Python has no long double, so `item` leaves it alone.
        return complex(value) if stored.kind == "c" else float(value)
    return value


_TENSORS: dict[str, Callable[..., StoredTensor]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch._utils._rebuild_xla_tensor": _from_device,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_device,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_device,
}
_CALLS: dict[str, Callable[..., object]] = {
    **_TENSORS,
    "torch.nn.parameter.Parameter": _parameter,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.serialization._get_layout": lambda name: str.__str__(name),
    "torch.Size": _size,
    "torch.device": _device,
    "collections.OrderedDict": _dict,
    "collections.Counter": _dict,
    "collections.defaultdict": lambda _factory=None: StatefulDict(),
    "collections.deque": lambda items=(), _most=None: list(_items(items)),
    "copyreg._reconstructor": _instance,
    "builtins.set": lambda items=(): set(map(as_key, _items(items))),
    "builtins.frozenset": lambda items=(): frozenset(map(as_key, _items(items))),
    "builtins.complex": lambda real, imaginary: complex(real, imaginary),
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda *arguments: bytearray(_bytes(*arguments)),
    "_codecs.encode": _bytes,
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
}
_NAMES = (*_STORAGE_CLASSES, *_DTYPES, "torch.Tensor")
GLOBALS = {name: Global(name, _CALLS.get(name)) for name in (*_CALLS, *_NAMES)}

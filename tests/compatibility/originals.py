"""What the samples hold. The release stored these, and the tests build them again to compare."""

import ml_dtypes  # noqa: F401  (registers its dtypes with NumPy)
import numpy as np

import storage_core as sc
from storage_core import backend

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
    *("complex64", "complex128"),
)
ERRORS = (
    *("BackendError", "BorrowError", "CopyRequiredError", "DTypeMismatchError"),
    *("DeviceMismatchError", "DeviceUnavailableError", "FileFormatError", "InvalidArgumentError"),
    *("MetaStorageError", "OutOfBoundsError", "OutOfMemoryError", "ReadOnlyError"),
    *("ShapeMismatchError", "StorageError", "UnsupportedDTypeError"),
)


def values(dtype):
    numbers = np.array([0, 1, 2, 3, 12, 96])
    return (numbers * (1 - 2j) if "complex" in dtype else numbers).astype(dtype)


def arrays():
    """The tensors of the saved file. Its format has no complex128."""
    matrices = {dtype: values(dtype).reshape(2, 3) for dtype in DTYPES if dtype != "complex128"}
    return matrices | {
        "scalar": np.array(-2.5, "float32"),
        "empty": np.empty((0, 4), "int16"),
        "transposed": matrices["int32"].T,
        "layer.0/größe": np.array([np.inf, -0.0, np.nan], "float16"),
    }


def instances():
    """One or more of each public class that pickles, by a label. A Stream does not pickle."""
    storage = sc.asstorage(values("float32"))
    matrix = sc.astensor(values("bfloat16").reshape(2, 3), requires_grad=True)
    return {
        "MemoryStats": sc.MemoryStats(*range(1, 10)),
        "BackendStatus": sc.BackendStatus(False, "no driver", "storage-core-npu"),
        "DeviceInfo": backend.DeviceInfo("card", 2**34, 2**32),
        "NativeView": sc.NativeView(4096, 8, 24, 7),
        "Device": sc.Device("cuda:1"),
        "Trace": sc.Trace(),
        **{name: getattr(sc, name)("the message") for name in ERRORS},
        "error with dtypes": sc.DTypeMismatchError("differ", np.dtype("int8"), np.dtype("bool")),
        **{f"Storage of {dtype}": sc.asstorage(values(dtype)) for dtype in DTYPES},
        "Storage window": storage[1:4],
        "Storage read-only": sc.asstorage(b"read-only"),
        "Storage empty": sc.empty(0, "int16"),
        "Storage on meta": sc.empty(1000, "float16", "meta"),
        "Tensor": matrix,
        "Tensor reversed": matrix.T[::-1],
        "Tensor with gaps": matrix[:, ::2],
        "Tensor repeating": sc.Tensor(storage, (2, 6), (0, 1)),
        "Tensor scalar": matrix[1, 2],
        "Tensor on meta": matrix.to("meta"),
        "bound Storage.clone": storage.clone,
        "bound Storage.tobytes": storage.tobytes,
        "bound Tensor.contiguous": matrix.T.contiguous,
        "bound Tensor.cpu": matrix.cpu,
    }


def tree():
    """A training state, with every kind of node that `save` records."""
    plain = [None, True, False, -(2**70), 0.1, float("-inf"), "é\n", b"\0", (), {1}, frozenset()]
    return {"step": 7, "plain": plain, "state": {0: (np.arange(2), sc.asstorage([1.5]))}}

"""Files of each format, written by the library that owns it."""

import io
import pickle
import zipfile

import numpy as np

from tests.support.parts import need_module


def write_gguf(path, arrays, metadata=None, *, alignment=None, **options):
    """An array may be a pair of its bytes and the name of their quantized type."""
    gguf = need_module("gguf")
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in (metadata or {}).items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, array in arrays.items():
        array, kind = array if isinstance(array, tuple) else (array, None)
        writer.add_tensor(name, array, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write(kind, path, arrays):
    """Write arrays of NumPy's own dtypes in one of the `KINDS`."""
    if kind == "safetensors":
        need_module("safetensors.numpy").save_file(arrays, path)
    elif kind == "gguf":
        write_gguf(path, arrays)
    elif kind in ("torch", "legacy torch"):
        torch = need_module("torch")
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        torch.save(tensors, path, _use_new_zipfile_serialization=kind == "torch")
    else:
        with open(path, "wb") as file:
            (np.savez if kind == "npz" else np.savez_compressed)(file, **arrays)
    return path


KINDS = {
    "safetensors": "safetensors",
    "gguf": "gguf",
    "torch": "torch",
    "legacy torch": "torch",
    "npz": "numpy",
    "compressed npz": "numpy",
}
"""Each way to write a file, and the format that it has."""


def zipped(members, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def torch_archive(pickled, **storages):
    """Make a `.pt` by hand, from opcodes that follow the protocol's or from a value."""
    data = b"\x80\2" + pickled if isinstance(pickled, bytes) else pickle.dumps(pickled, 2)
    members = {f"archive/data/{key}": value for key, value in storages.items()}
    return zipped({"archive/data.pkl": data, **members})


def bytes_read():
    with open("/proc/self/io") as file:
        return int(file.readline().split()[1])

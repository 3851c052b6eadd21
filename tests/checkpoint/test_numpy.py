"""`.npy` and `.npz` files load as `numpy.load` reads them."""

import io
import struct
import zipfile
import zlib

import ml_dtypes
import numpy as np
import pytest

import storage_core as sc
from tests.checkpoint.samples import MIB, leaks_nothing, noise
from tests.checkpoint.writers import zipped

DTYPES = ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16"]


def npy(array, version=None):
    np.lib.format.write_array(buffer := io.BytesIO(), array, version)
    return buffer.getvalue()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_either_order_and_byte_order_load(device, tmp_path, save):
    base = np.arange(24).reshape(2, 3, 4) * (1 + 2j)
    arrays = {
        f"{order}/{side}{dtype}": np.asarray(
            base if "c" in dtype else base.real, side + dtype, order
        )
        for dtype in DTYPES
        for side in "<>"
        for order in "CF"
    } | {"0-d": np.array(3), "empty": np.zeros((0, 2))}
    save(tmp_path / "arrays.npz", **arrays)
    tensors = sc.load(tmp_path / "arrays.npz", device)
    assert list(tensors) == list(arrays)
    for name, array in arrays.items():
        assert tensors[name].dtype.name == array.dtype.name
        assert np.array_equal(tensors[name].to_numpy(), array)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_an_npy_is_one_tensor_named_by_its_stem(tmp_path, version):
    (tmp_path / "épée.npy").write_bytes(npy(np.eye(2), version))
    [(name, tensor)] = sc.load(tmp_path / "épée.npy", mmap=True).items()
    assert (name, tensor.storage.tolist(), tensor.storage.is_unique) == (
        "épée",
        [1, 0, 0, 1],
        False,
    )


def test_a_header_is_parsed_again_if_another_thread_upset_pythons_parser(tmp_path, monkeypatch):
    np.save(tmp_path / "w.npy", [1, 2])
    read, faults = np.lib.format.read_array_header_1_0, [SystemError("recursion depth mismatch")]

    def fails_once(file):
        header = read(file)
        if faults:
            raise faults.pop()
        return header

    monkeypatch.setattr(np.lib.format, "read_array_header_1_0", fails_once)
    assert (sc.load(tmp_path / "w.npy")["w"].tolist(), faults) == ([1, 2], [])


def test_a_compressed_array_of_several_chunks_loads_with_progress(tmp_path):
    array, calls = np.resize(noise((1009,), "int32"), 5 * MIB), []
    np.savez_compressed(tmp_path / "w.npz", w=array)
    tensors = sc.load(tmp_path / "w.npz", progress=lambda done, _: calls.append(done))
    assert np.array_equal(tensors["w"].numpy(), array)
    assert len(calls) > 3


def test_objects_and_strings_are_refused_and_block_no_other_array(tmp_path):
    np.savez(path := tmp_path / "mixed.npz", o=np.array([{}]), s=np.array(["a"]), w=np.ones(1))
    assert list(sc.load(path, names="w")) == ["w"]
    for name, cause in (("o", "is an object array"), ("s", "has the unsupported dtype '<U1'")):
        with pytest.raises(sc.FileFormatError, match=f"'{name}' {cause}"):
            sc.load(path, names=name)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_a_dtype_that_numpy_saves_without_its_name_blocks_no_other_array(tmp_path, name):
    np.savez(path := tmp_path / "mixed.npz", x=np.ones(2, getattr(ml_dtypes, name)), w=np.ones(1))
    assert list(sc.load(path, names="w")) == ["w"]
    with pytest.raises(sc.FileFormatError, match=r"'x'.*without their names"):
        sc.load(path)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_a_dtype_without_its_name_loads_into_that_dtype(tmp_path, name):
    array = np.arange(6).reshape(2, 3).astype(getattr(ml_dtypes, name)).T
    np.save(path := tmp_path / "x.npy", array)
    sc.load(path, slices={"x": np.s_[1:]}, into={"x": (target := np.zeros((2, 2), array.dtype))})
    assert np.array_equal(target, array[1:])
    for wrong in (None, {"x": np.zeros((3, 2), "f2")}):
        with pytest.raises(sc.FileFormatError, match=f"`into` of its own dtype.*{name}"):
            sc.load(path, into=wrong)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(sc.FileFormatError, match="truncated"):
        sc.load(path, into={"x": array})


def claiming(data, size, crc=None):
    """Compress `data` as a member whose size, and maybe CRC, are stated wrongly."""
    archive = bytearray(zipped({"w.npy": data}, zipfile.ZIP_DEFLATED))
    listing = archive.rindex(b"PK\1\2")
    struct.pack_into("<I", archive, listing + 24, size)
    if crc is not None:
        struct.pack_into("<I", archive, listing + 16, crc)
    return archive


GOOD = npy(np.ones(100))
BAD = {
    "objects": (npy(np.array([None])), "object array"),
    "cut": (GOOD[:-1], "truncated"),
    "cut in the header": (GOOD[:40], "truncated"),
    "two arrays": (GOOD * 2, "trailing"),
    "long header": (b"\x93NUMPY\2\0\0\0\0\x7f", "header of"),
    "code": (GOOD.replace(b"False", b"id(1)"), "damaged header"),
    "negative length": (GOOD.replace(b"(100,)", b"(-10,)"), "shape"),
    "inflates past": (claiming(GOOD + bytes(8 * MIB), len(GOOD)), "inflates past"),
    "with its crc": (claiming(GOOD + bytes(MIB), len(GOOD), zlib.crc32(GOOD)), "inflates past"),
    "past its shape": (zipped({"w.npy": GOOD + bytes(MIB)}, zipfile.ZIP_DEFLATED), "trailing"),
    "ends early": (claiming(GOOD[:-8], len(GOOD)), "ends before"),
    "vast claim": (claiming(GOOD, 2**31), "cannot give"),
    "flipped bit": (zipped({"w.npy": GOOD}).replace(b"\xf0?", b"\xf1?", 1), "CRC"),
    "bzip2": (zipped({"w.npy": GOOD}, zipfile.ZIP_BZIP2), "another method"),
}


@pytest.mark.parametrize(("data", "cause"), BAD.values(), ids=BAD)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, data, cause):
    (tmp_path / "file").write_bytes(data)
    with leaks_nothing(), pytest.raises(sc.FileFormatError, match=rf"[/\\]file: .*{cause}"):
        sc.load(tmp_path / "file")

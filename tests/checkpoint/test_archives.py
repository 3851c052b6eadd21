"""No damage to a zip archive, and nothing around one, passes in silence."""

import io
import itertools
import zipfile

import numpy as np
import pytest

import storage_core as sc
from storage_core._checkpoint.formats import zips
from storage_core._checkpoint.shards import Shards
from tests.checkpoint.samples import MIB
from tests.checkpoint.writers import write, zipped
from tests.support.parts import need_module
from tests.support.processes import run_python

torch = need_module("torch")


def flip(path, pattern):
    data = bytearray(path.read_bytes())
    data[data.index(pattern)] ^= 1
    path.write_bytes(data)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["torch", "npz"])
@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize(("rows", "order"), [(2, "C"), (4500, "C"), (4500, "F")])
def test_a_flipped_bit_is_refused(tmp_path, kind, dtype, rows, order):
    array = np.ones((rows, 1001), np.float32, order)
    array[rows // 2, 500] = 1234
    path = write(kind, tmp_path / "file", {"a": np.ones(3), "w": array})
    assert np.array_equal(sc.load(path, dtype=dtype)["w"].numpy(), array)

    flip(path, np.float32([1, 1234, 1]).tobytes())

    with sc.Checkpoint(path) as file:
        assert file.load(slices={"w": 0})["w"].numpy().all()
        for _ in range(2):
            with pytest.raises(sc.FileFormatError, match="CRC"):
                file.load(dtype=dtype)
        assert file.load(names="a")["a"].numpy().all()


def test_a_flipped_bit_is_refused_on_every_device(tmp_path, device):
    path = write("torch", tmp_path / "file", {"w": np.arange(MIB // 2, dtype=np.float32)})
    flip(path, np.float32([1234, 1235]).tobytes())
    with pytest.raises(sc.FileFormatError, match="CRC"):
        sc.load(path, device)


def test_crcs_are_checked_without_zlib_ng(tmp_path):
    path = write("torch", tmp_path / "file", {"w": np.arange(9, dtype=np.float32)})
    flip(path, np.float32([4, 5]).tobytes())
    program = f"""
        import sys
        sys.modules["zlib_ng"] = None
        import storage_core as sc
        try:
            sc.load({str(path)!r})
        except sc.FileFormatError as error:
            print(error)
    """
    assert "CRC is wrong" in run_python(program).stdout


def test_a_flipped_bit_in_the_pickle_is_refused(tmp_path):
    path = write("torch", tmp_path / "file", {"weight": np.ones(3)})
    flip(path, b"weight")
    with pytest.raises(sc.FileFormatError, match="CRC"):
        sc.load(path)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_pieces_are_checked_in_whatever_order_they_are_read(tmp_path, order):
    path = write("torch", tmp_path / "file", {"w": np.arange(999, dtype=np.uint16)})

    def read_pieces():
        shards = Shards(path, None, None)
        entry = shards.entry("w")
        try:
            for number in order:
                entry.source.read(entry.start + 666 * number, 666)
        finally:
            shards.close()

    read_pieces()
    flip(path, np.uint16([500, 501]).tobytes())
    with pytest.raises(sc.FileFormatError, match="CRC"):
        read_pieces()


def test_tensors_that_are_read_through_but_not_wanted_pass_their_check(tmp_path):
    arrays = {str(number): np.full(2, number) for number in range(20)}
    path = write("torch", tmp_path / "file", arrays)
    flat = torch.arange(40)
    torch.save({name: flat[2 * int(name) :][:2] for name in arrays}, tmp_path / "views")
    for file in (path, tmp_path / "views"):
        assert sc.load(file, names=["0", "2", "4", "19"])["4"].numpy()[0] in (4, 8)


def test_a_torch_file_without_crcs_loads(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = write("torch", tmp_path / "file", {"w": np.arange(5)})
    finally:
        torch.serialization.set_crc32_options(True)
    assert zipfile.ZipFile(path).testzip() is not None
    assert sc.load(path)["w"].numpy().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "kinds", list(itertools.product(["torch", "legacy torch", "npz"], repeat=2))
)
def test_two_checkpoints_in_one_file_are_refused(tmp_path, kinds):
    first, second = (write(kind, tmp_path / "a", {kind: np.ones(3)}).read_bytes() for kind in kinds)
    assert len(sc.load(io.BytesIO(first + b"\0\n"))) == 1
    with pytest.raises(sc.FileFormatError, match="more than one checkpoint"):
        sc.load(io.BytesIO(first + second))


@pytest.mark.parametrize("count", [1, 2])
def test_one_file_of_a_distributed_checkpoint_is_refused(tmp_path, count):
    torch.save(torch.ones(3), piece := io.BytesIO())
    (tmp_path / "__0_0.distcp").write_bytes(piece.getvalue() * count)
    with pytest.raises(sc.FileFormatError, match="cannot be loaded by itself"):
        sc.load(tmp_path / "__0_0.distcp")


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_array_without_the_suffix_is_loaded(compression):
    members = {"a.npy": npy(1), "é": npy(2), "notes": b"text", "empty": b""}
    loaded = sc.load(io.BytesIO(zipped(members, compression)))
    assert {name: tensor.numpy().item() for name, tensor in loaded.items()} == {"a": 1, "é": 2}
    with pytest.raises(sc.FileFormatError, match="one name"):
        sc.load(io.BytesIO(zipped({"a.npy": npy(1), "a": npy(2)}, compression)))


@pytest.mark.parametrize("listed", [b"c.npy", b"b.npx", b"b.np/"])
def test_a_name_that_differs_between_the_directory_and_its_member_is_refused(listed):
    data = listed.join(zipped({"a.npy": npy(1), "b.npy": npy(2)}).rsplit(b"b.npy", 1))
    with pytest.raises(sc.FileFormatError, match="another name"):
        sc.load(io.BytesIO(data))


def columns(rows, count):
    return np.arange(rows * count, dtype=np.float32).reshape(count, rows).T


def test_a_member_that_is_read_in_scattered_pieces_is_checked(tmp_path, monkeypatch):
    monkeypatch.setattr("storage_core._checkpoint.formats.checksums._MOST_WAITING", 4)
    array, file = columns(2**13, 16), tmp_path / "a.pt"
    torch.save({"a": torch.from_numpy(array)}, file)

    def read():
        storage = sc.load(file, lazy=True)["a"].storage
        return [storage[at : at + 2**15].to_numpy() for at in range(0, array.size, 2**15)]

    assert np.array_equal(np.concatenate(read()), array.ravel())
    flip(file, array[5000:5002, 9].tobytes())
    with pytest.raises(sc.FileFormatError, match="CRC is wrong"):
        read()


def test_a_lazy_transposed_member_is_not_inflated_for_each_chunk(tmp_path, monkeypatch):
    array, file = columns(2**10, 2**9) % 251, tmp_path / "a.npz"
    np.savez_compressed(file, a=array)
    inflate, counts = zips._inflate, []
    monkeypatch.setattr(zips, "_inflate", lambda stream, n: counts.append(n) or inflate(stream, n))
    storage = sc.load(file, lazy=True)["a"].storage
    chunks = [storage[at : at + 2**15].to_numpy() for at in range(0, array.size, 2**15)]
    assert np.array_equal(np.concatenate(chunks), array.ravel())
    assert sum(counts) < 6 * array.nbytes

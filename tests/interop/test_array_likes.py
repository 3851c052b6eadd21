"""Objects with only `__array_interface__` or `__array__`, and masked values."""

from types import SimpleNamespace

import numpy as np
import pytest

import storage_core as sc
from tests.interop.libraries import pa
from tests.support.processes import run_python

MATRIX = np.arange(6.0).reshape(2, 3)


def described(**interface):
    return SimpleNamespace(__array_interface__={"version": 3, "typestr": "|u1", **interface})


class Wrapper:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


class Refuser(Wrapper):
    dtype = np.dtype("float64")

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **options):
        raise BufferError("not today")


@pytest.mark.parametrize(
    "wrap", [Wrapper, lambda array: described(**array.__array_interface__)], ids=["method", "dict"]
)
@pytest.mark.parametrize("copy", [None, False])
def test_an_array_like_is_shared(wrap, copy):
    tensor = sc.astensor(wrap(MATRIX.T), copy=copy)
    assert tensor.to_numpy().tolist() == MATRIX.T.tolist()
    assert np.shares_memory(tensor.numpy(), MATRIX)


def test_the_buffer_of_an_interface_is_held():
    memory = bytearray(b"abcd")
    storage = sc.asstorage(described(data=memory, shape=(2,), offset=1))
    with pytest.raises(BufferError):
        memory.clear()
    assert storage.tobytes() == b"bc"


@pytest.mark.parametrize(
    "data",
    [
        described(data=b"ab", shape=(4096,)),
        described(data=(0, False), shape=(4,)),
        described(data=b"ab", shape=(2,), mask=np.ones(2, bool)),
        described(data=b"abcdefgh", shape=(1,), typestr="|O"),
        described(),
        Wrapper([1, 2]),
        pa.array([1.0, None]),
        pa.table({"column": [1.0, None]}),
    ],
    ids=["short", "null", "mask", "objects", "no data", "no array", "nulls", "table with nulls"],
)
def test_a_bad_array_like_is_refused(data):
    with pytest.raises(sc.InvalidArgumentError):
        sc.astensor(data)


def test_a_chunked_array_is_copied_and_never_passed_off_as_shared():
    chunks = pa.chunked_array([[1], [2]])
    assert sc.asstorage(chunks).tolist() == [1, 2]
    with pytest.raises(sc.CopyRequiredError):
        sc.asstorage(chunks, copy=False)


def test_after_a_refused_export_only_a_copy_of_the_same_dtype_serves():
    tensor = sc.astensor(Refuser(MATRIX))
    assert tensor.to_numpy().tolist() == MATRIX.tolist()
    assert not np.shares_memory(tensor.numpy(), MATRIX)
    for call in (
        lambda: sc.astensor(Refuser(MATRIX), copy=False),
        lambda: sc.astensor(Refuser(MATRIX.astype("float32"))),
        lambda: sc.from_dlpack(Refuser(MATRIX)),
    ):
        with pytest.raises(sc.CopyRequiredError, match="not today"):
            call()


def test_a_sharded_jax_array_is_saved(tmp_path):
    path = str(tmp_path / "sharded.safetensors")
    program = f"""
        import jax, numpy as np, storage_core as sc
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        halves = NamedSharding(Mesh(np.array(jax.devices()), "x"), PartitionSpec("x"))
        array = jax.device_put(np.arange(4).astype("bfloat16"), halves)
        assert len(array.addressable_shards) == 2
        sc.save({path!r}, {{"array": array}})
    """
    run_python(program, env={"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"})
    loaded = sc.load(path)["array"]
    assert (loaded.dtype.name, loaded.storage.tolist()) == ("bfloat16", [0, 1, 2, 3])


@pytest.mark.parametrize(
    "use",
    [
        lambda masked: sc.astensor([masked, masked]),
        lambda masked: sc.astensor([([1, 2],), (masked,)]),
        lambda masked: sc.asstorage([1.0, masked[1]]),
        lambda masked: sc.asstorage(Wrapper(masked)),
        lambda masked: sc.zeros(2).fill(np.ma.masked),
        lambda masked: sc.full(2, np.ma.array(5, mask=True)),
    ],
)
def test_a_mask_is_never_dropped(use):
    with pytest.raises(sc.InvalidArgumentError, match="mask"):
        use(np.ma.array([1, 2], mask=[False, True]))


def test_masked_arrays_with_nothing_masked_are_data():
    assert sc.asstorage([np.ma.array([1, 2]), np.ma.array([3, 4])]).tolist() == [1, 2, 3, 4]


def test_a_masked_array_with_nothing_masked_is_data():
    for _ in range(2):  # The first use of a dtype takes another path.
        assert sc.asstorage(np.ma.array([1.0, 2.0])).tolist() == [1, 2]

"""Tensors that stay in their checkpoint until they are used, and are dropped when they are not."""

import gc
import io
import os
import pickle
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import storage_core as sc
from tests.checkpoint.samples import MIB, contents, noise, open_files
from tests.checkpoint.servers import serving
from tests.checkpoint.writers import KINDS, bytes_read, write, write_gguf
from tests.memory.holders import wait_until
from tests.support.parts import need_module

ARRAYS = {"matrix": noise((6, 5, 4), "int16"), "row": noise((7,), "int32"), "none": np.zeros(0)}


@pytest.fixture(autouse=True)
def _no_host_limit():
    yield
    sc.set_limit("cpu", None)


def use(tensor):
    with tensor.native(write=False):
        pass


@pytest.mark.parametrize("kind", KINDS)
def test_a_lazy_tensor_holds_no_memory_until_it_is_used(kind, device, path):
    write(kind, path, {name: ARRAYS[name] for name in ("matrix", "row")})
    before = sc.memory_stats(device)
    with sc.Checkpoint(path) as checkpoint:
        tensors = checkpoint.load(device, lazy=True)
    assert all(tensor.is_spilled for tensor in tensors.values())
    assert sc.memory_stats(device).allocated_bytes == before.allocated_bytes

    matrix = tensors["matrix"]
    assert matrix[1:5:2, ::-1, 1].tolist() == ARRAYS["matrix"][1:5:2, ::-1, 1].tolist()
    assert matrix.take([4, 0], 1).tolist() == ARRAYS["matrix"].take([4, 0], 1).tolist()
    assert matrix.is_spilled
    use(matrix)
    assert not matrix.is_spilled
    assert matrix.tobytes() == ARRAYS["matrix"].tobytes()


def test_an_unwritten_one_is_just_dropped_and_a_written_one_keeps_its_values(device, path):
    sc.save(path, ARRAYS)
    sc.set_limit("cpu", None, spill=True)
    tensors = sc.load(path, device, lazy=True)
    use(tensors["matrix"])
    before = [sc.memory_stats(where) for where in (device, "cpu")]
    sc.spill(tensors)
    after = [sc.memory_stats(where) for where in (device, "cpu")]
    assert tensors["matrix"].is_spilled
    assert after[0].downloaded_bytes == before[0].downloaded_bytes
    assert after[0].disk_bytes == before[0].disk_bytes

    tensors["row"][2] = 5
    sc.spill(tensors)
    path.write_bytes(b"")
    assert tensors["row"].tolist() == [*ARRAYS["row"][:2], 5, *ARRAYS["row"][3:]]


def test_on_cpu_it_is_dropped_with_no_disk_unless_it_was_exported_writable(path):
    sc.save(path, ARRAYS)
    matrix, row, _ = sc.load(path, names=ARRAYS, lazy=True).values()
    use(matrix)
    row.numpy()[0] = 1
    sc.spill([matrix, row])
    assert (matrix.is_spilled, row.is_spilled, row[0].item()) == (True, False, 1)


@pytest.fixture(scope="module")
def decoded(tmp_path_factory):
    """Give lazy tensors that are sliced, converted or decoded, each with the bytes it must have."""
    gguf, folder = need_module("gguf"), tmp_path_factory.mktemp("decoded")
    weights = np.random.default_rng(0).normal(size=(3, 4, 64)).astype("float32")
    write_gguf(
        folder / "q", {"w": (gguf.quantize(weights, gguf.GGMLQuantizationType.Q8_0), "Q8_0")}
    )
    codes, grid = weights[0].astype("float8_e4m3fn"), np.float32([[2], [3], [5], [7]])
    sc.save(folder / "f", {"x.weight": codes, "x.weight_scale": grid, "w": weights})
    loads = [
        (folder / "q", "w", np.s_[::-1]),
        (folder / "f", "x.weight", np.s_[1:, 3::2]),
        (folder / "f", "w", np.s_[:, ::-2, 5:]),
    ]
    return [
        [
            sc.load(file, dtype="float16", slices={name: key}, lazy=lazy)[name]
            for lazy in (True, False)
        ]
        for file, name, key in loads
    ]


@given(st.data())
def test_any_bytes_of_a_decoded_slice_are_those_of_an_eager_load(decoded, data):
    lazy, eager = (one.storage.view("uint8") for one in data.draw(st.sampled_from(decoded)))
    start = data.draw(st.integers(1, len(eager)))
    end = data.draw(st.integers(start, len(eager)))
    assert lazy[start:end].tobytes() == eager[start:end].tobytes()
    assert lazy.is_spilled


def test_a_table_larger_than_the_limits_serves_rows_and_is_saved(device, path, tmp_path):
    table = noise((4096, 256), "float32")
    sc.save(path, {"table": table})
    gc.collect()
    for where in (device, "cpu"):
        sc.set_limit(where, sc.memory_stats(where).allocated_bytes + MIB, spill=True)
    before = bytes_read()
    lazy = sc.load(path, device, lazy=True)["table"]
    assert lazy.take([7, 4000], 0).tobytes() == table[[7, 4000]].tobytes()
    assert bytes_read() - before < MIB
    sc.save(tmp_path / "copy", {"table": lazy.T})
    assert lazy.is_spilled
    with pytest.raises(sc.OutOfMemoryError, match="4 MiB"):
        use(lazy)
    sc.set_limit("cpu", None)
    assert sc.load(tmp_path / "copy")["table"].tobytes() == table.T.tobytes()


@pytest.mark.parametrize("how", ["fill", "copy", "load"])
def test_overwriting_all_of_one_does_not_read_it(device, path, tmp_path, how):
    sc.save(path, ARRAYS)
    sc.save(tmp_path / "new", {"row": np.full(7, 3, "int32")})
    row = sc.load(path, device, lazy=True)["row"]
    path.write_bytes(b"")
    if how == "load":
        sc.load(tmp_path / "new", into={"row": row})
    else:
        row[::-1] = 3 if how == "fill" else np.full(7, 3, "int32")
    sc.spill(row)
    assert row.tolist() == [3] * 7


@pytest.mark.parametrize("change", ["overwritten", "truncated"])
def test_a_source_that_has_changed_never_gives_other_values(device, path, change):
    sc.save(path, ARRAYS)
    row, target = sc.load(path, device, lazy=True)["row"], sc.zeros(3, "int32")
    with open(path, "r+b") as file:
        file.write(b"?" * path.stat().st_size) if change == "overwritten" else file.truncate(9)
    for read in (row.tolist, lambda: use(row), lambda: target.copy_from(row[:3])):
        with pytest.raises(sc.FileFormatError, match=path.name):
            read()
    assert (row.is_spilled, target.tolist()) == (True, [0] * 3)


@pytest.mark.posix("a file that can be replaced while it is open")
@pytest.mark.parametrize("change", [os.remove, lambda path: sc.save(path, {"row": [1]})])
def test_a_file_that_was_deleted_or_replaced_still_serves_until_its_tensors_go(path, change):
    sc.save(path, ARRAYS)
    before = open_files()
    tensors = sc.load(path, lazy=True)
    change(path)
    assert contents(tensors) == contents(ARRAYS)
    del tensors
    assert open_files() == before


@pytest.mark.posix("reads at an offset")
def test_it_outlives_the_file_object_that_it_came_from(path):
    sc.save(path, ARRAYS)
    with open(path, "rb") as file, io.BytesIO(path.read_bytes()) as memory:
        loaded = [sc.load(source, lazy=True) for source in (file, memory)]
        memory.seek(0)
        memory.write(bytes(path.stat().st_size))
    assert [contents(tensors) for tensors in loaded] == [contents(ARRAYS)] * 2


def test_a_url_is_read_when_used_and_its_change_is_noticed(path):
    sc.save(path, {**ARRAYS, "large": np.zeros(4 * MIB, "uint8")})
    with serving(path.parent) as server:
        tensors = sc.load(f"{server.url}/{path.name}", lazy=True)
        assert tensors["row"].tobytes() == ARRAYS["row"].tobytes()
        assert server.sent < 2 * MIB
        sc.save(path, {"large": np.ones(5 * MIB, "uint8")})
        with pytest.raises(sc.FileFormatError, match="changed"):
            tensors["large"][-9:].tolist()


def test_prefetch_reads_on_another_thread_and_leaves_errors_to_the_use(device, path):
    class Gated(io.BytesIO):
        is_open = True

        def readinto(self, buffer):
            wait_until(lambda: self.is_open)
            return super().readinto(buffer)

    sc.save(path, ARRAYS)
    file = Gated(path.read_bytes())
    matrix, row, _ = sc.load(file, device, names=ARRAYS, lazy=True).values()
    file.is_open = False
    sc.prefetch(matrix)
    assert matrix.is_spilled
    file.is_open = True
    wait_until(lambda: not matrix.is_spilled)
    assert matrix.tobytes() == ARRAYS["matrix"].tobytes()

    file.truncate(9)
    sc.prefetch(row)
    sc.synchronize()
    with pytest.raises(sc.FileFormatError):
        use(row)


@pytest.mark.parametrize("other", [{"mmap": True}, {"into": {}}])
def test_it_excludes_mmap_and_into(path, other):
    with pytest.raises(sc.InvalidArgumentError, match="lazy"):
        sc.load(path, lazy=True, **other)


def test_a_load_that_does_not_fit_names_the_cause_and_the_way_out(path):
    sc.save(path, {"w": np.zeros(MIB, "float32")})
    length = int.from_bytes((data := path.read_bytes())[:8], "little")
    header = data[8 : 8 + length] + b" "
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[8 + length :])
    sc.set_limit("cpu", MIB)
    with pytest.raises(sc.OutOfMemoryError, match=r"cannot be mapped.*lazy=True"):
        sc.load(path, mmap=True)


def test_weights_of_a_few_sizes_take_turns_in_the_same_blocks(path):
    sc.save(path, {str(n): np.zeros((1, 3, 8)[n % 3] * 1024, "uint8") for n in range(180)})
    weights = list(sc.load(path, lazy=True).values())
    gc.collect()
    sc.empty_cache()
    sc.set_limit("cpu", sc.memory_stats("cpu").allocated_bytes + 240 * 1024, spill=True)

    def one_pass():
        return sum([weight.is_spilled * weight.nbytes + (use(weight) or 0) for weight in weights])

    one_pass()
    before = sc.memory_stats("cpu")
    read = [one_pass() for _ in range(20)]
    assert sc.memory_stats("cpu").misses - before.misses < 100
    # Least recently used would read all 720 KiB, and no rule could manage with less than 480.
    assert np.mean(read) < 0.8 * 720 * 1024


@pytest.mark.parametrize("read", [lambda x: pickle.dumps(x, 5), lambda x: x.__dask_tokenize__()])
def test_to_pickle_or_hash_one_is_not_to_write_it(path, read):
    sc.save(path, ARRAYS)
    matrix = sc.load(path, lazy=True)["matrix"]
    use(matrix)
    read(matrix)
    sc.spill(matrix)
    assert matrix.is_spilled


def test_prefetch_gives_up_at_the_first_that_does_not_fit(path):
    sc.save(path, {str(n): noise((1024,), "uint8") for n in range(40)})
    weights = sc.load(path, lazy=True)
    sc.set_limit("cpu", 1024)
    refusals = gc.get_stats()[-1]["collections"]  # Each costs a full collection.
    sc.prefetch(weights)
    sc.synchronize("cpu")
    assert gc.get_stats()[-1]["collections"] - refusals < 20


def test_a_tensor_of_over_half_the_limit_stays_while_it_is_part_of_the_loop(tmp_path):
    shapes = {f"layer{n}": 2**16 for n in range(64)} | {"head": 2**20}
    sc.save(
        path := tmp_path / "m.safetensors", {n: sc.zeros(s, "uint8") for n, s in shapes.items()}
    )
    gc.collect()
    sc.set_limit("cpu", sc.memory_stats("cpu").allocated_bytes + 3 * 2**19, spill=True)
    *layers, head = sc.load(path, lazy=True).values()

    stayed = []
    for _ in range(8):
        for layer in layers:
            use(layer)
        stayed.append(not head.is_spilled)
        use(head)
    assert all(stayed[3:])

    for layer in layers[:16] * 20:
        use(layer)
    assert head.is_spilled
    assert not any(layer.is_spilled for layer in layers[:16])


def test_an_export_needs_no_room_beside_a_prefetch_of_the_same_tensor():
    class Slow(io.BytesIO):
        reading = None

        def wait(self):
            if self.reading is not None and not self.reading.is_set():
                self.reading.set()
                time.sleep(0.1)

        def read(self, *arguments):
            self.wait()
            return super().read(*arguments)

        def readinto(self, buffer):
            self.wait()
            return super().readinto(buffer)

    sc.save(file := Slow(), {"w": sc.full(MIB, 7, "uint8")})
    file.seek(0)
    gc.collect()
    sc.set_limit("cpu", sc.memory_stats("cpu").allocated_bytes + 3 * MIB // 2, spill=True)
    tensor, file.reading = sc.load(file, lazy=True)["w"], threading.Event()
    sc.prefetch(tensor)
    assert file.reading.wait(30)
    assert (tensor.numpy() == 7).all()

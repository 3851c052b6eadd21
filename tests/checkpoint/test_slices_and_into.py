"""`slices` reads part of a tensor, and `into` puts it in memory that the caller has."""

import contextlib
import gc
import itertools
import random
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import storage_core as sc
from storage_core._checkpoint import chunks, targets, workers
from tests.checkpoint.samples import MIB, leaks_nothing, noise
from tests.checkpoint.writers import KINDS, bytes_read, write
from tests.support.parts import need_module

CUBE = np.arange(6 * 40 * 50, dtype=np.float32).reshape(6, 40, 50)
W = CUBE[0, :4, :6].copy()


@pytest.fixture
def small(path):
    sc.save(path, {"w": W, "v": W + 1, "steps": np.arange(3)})
    return path


@pytest.fixture(scope="module")
def cubes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cubes")
    files = [write(kind, folder / kind, {"w": CUBE}) for kind in KINDS]
    np.savez_compressed(folder / "odd.npz", w=np.asfortranarray(CUBE).astype(">f4"))
    opened = [sc.Checkpoint(file) for file in (*files, folder / "odd.npz")]
    yield opened
    for file in opened:
        file.close()


@given(data=st.data())
def test_any_slice_lands_in_any_target_as_numpy_would_put_it(device, cubes, data):
    key = data.draw(basic_indices(CUBE.shape, allow_newaxis=True))
    file, expected = data.draw(st.sampled_from(cubes)), CUBE[key]
    dtype = data.draw(st.sampled_from(["float32", "float64"]))
    steps = tuple(slice(None, None, data.draw(st.sampled_from([2, -2]))) for _ in expected.shape)
    with pytest.MonkeyPatch.context() as patch:
        size = data.draw(st.sampled_from([2**13, 2**23]))
        patch.setattr(chunks, "CHUNK_BYTES", size)
        patch.setattr(chunks, "chunk_bytes", lambda: size)
        fresh = file.load(device, dtype, slices={"w": key})["w"]
        assert fresh.is_contiguous
        assert np.array_equal(fresh.to_numpy(), expected)
        if expected.size > 2000 and device != "cpu":
            return
        roomy = np.full([2 * length for length in expected.shape], -1, dtype)
        target = sc.astensor(roomy, device=device, copy=True)
        file.load(slices={"w": key}, into={"w": target[steps]})
    roomy[steps] = expected
    assert np.array_equal(target.to_numpy(), roomy)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "compressed" not in kind])
@pytest.mark.parametrize("key", [np.s_[1000:1500], np.s_[::8], np.s_[-1:-400:-3], 7], ids=str)
@pytest.mark.posix("/proc")
def test_a_slice_of_rows_reads_only_those_rows(tmp_path, kind, key):
    array = noise((4096, 256), "int32")
    path = write(kind, tmp_path / "file", {"w": array})
    sc.load(path, "meta")
    before = bytes_read()
    rows = sc.load(path, slices={"w": key})["w"]
    assert bytes_read() - before < array[key].nbytes + MIB // 8
    assert rows.tobytes() == array[key].tobytes()


def test_large_slices_and_transposes_have_their_values(device, tmp_path):
    array = noise((1100, 2300), "int32")
    np.savez(tmp_path / "w.npz", w=array, T=array.T)
    tensors = sc.load(tmp_path / "w.npz", device, slices={"w": np.s_[:, 100:1200]})
    assert tensors["w"].tobytes() == array[:, 100:1200].tobytes()
    assert tensors["T"].tobytes() == array.T.tobytes()


def test_a_slice_of_rows_is_mapped_and_one_of_columns_is_copied(small):
    tensors = sc.load(small, mmap=True, slices={"w": np.s_[1:3], "v": np.s_[:, 2]})
    assert [tensors[name].storage.is_unique for name in "wv"] == [False, True]
    assert [tensors[name].tobytes() for name in "wv"] == [W[1:3].tobytes(), (W + 1)[:, 2].tobytes()]


def test_into_loads_exactly_its_names_and_returns_views(device, small):
    array, storage = np.zeros((4, 6), np.float16), sc.zeros(24, device=device)
    tensors = sc.load(small, into={"v": array, "w": storage})
    assert list(tensors) == ["v", "w"]
    assert (array.tolist(), storage.tobytes()) == ((W + 1).tolist(), W.tobytes())
    assert np.shares_memory(tensors["v"].numpy(), array)
    storage.fill(3)
    assert tensors["w"].to_numpy().tolist() == np.full((4, 6), 3).tolist()


def test_device_and_dtype_apply_to_the_other_names(device, small):
    array = np.zeros((4, 6))
    tensors = sc.load(small, device, "float16", names=["v", "w"], into={"w": array})
    assert [(t.device, t.dtype) for t in tensors.values()] == [
        (sc.Device(device), "float16"),
        (sc.Device("cpu"), "float64"),
    ]
    assert np.array_equal(array, W)


@pytest.mark.parametrize("form", ["safetensors", "torch"])
def test_a_torch_model_with_tied_weights_is_filled_in_place(path, form):
    torch = need_module("torch")

    def model():
        layers = torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9)
        layers[2].weight = layers[0].weight
        return torch.nn.Sequential(*layers)

    trained, fresh = model(), model().bfloat16()
    if form == "torch":
        torch.save(trained.state_dict(), path)
    else:
        need_module("safetensors.torch").save_model(trained, path)
    assert list(sc.load(path, into=fresh.state_dict())) == list(fresh.state_dict())
    for name, value in trained.bfloat16().state_dict().items():
        assert torch.equal(fresh.state_dict()[name], value)


def test_of_two_tensors_for_the_same_memory_the_last_is_loaded(small):
    array = np.zeros((4, 6), np.float32)
    sc.load(small, into={"v": array, "w": array[:]})
    assert np.array_equal(array, W)


class Copier:
    def __array__(self, dtype=None, copy=None):
        return np.zeros((4, 6), np.float32)


SHARED = np.zeros(30, np.float32)
WIDE = np.zeros((4, 10), np.float32)
# Storages are made by the test: the soak counts any that a module holds as a leak.
WRONG = {
    "absent": ({"wv": np.zeros((4, 6))}, sc.InvalidArgumentError, "no tensor 'wv'"),
    "shape": ({"w": np.zeros((6, 4))}, sc.ShapeMismatchError, r"'w'.*\(4, 6\).*\(6, 4\)"),
    "size": (lambda: {"w": sc.zeros(25)}, sc.ShapeMismatchError, "'w'"),
    "float to int": ({"w": np.zeros((4, 6), "i4")}, sc.DTypeMismatchError, "'w'.*Only floats"),
    "int to float": ({"steps": np.zeros(3)}, sc.DTypeMismatchError, "'steps'"),
    "list": ({"steps": [0, 0, 0]}, sc.CopyRequiredError, "list"),
    "byte order": ({"w": np.zeros((4, 6), ">f4")}, sc.CopyRequiredError, "byte order"),
    "__array__": ({"w": Copier()}, sc.UnsupportedDTypeError, "not data"),
    "read-only": ({"w": np.broadcast_to(W, W.shape)}, sc.ReadOnlyError, "'w'"),
    "repeats": (
        lambda: {"w": sc.Tensor(sc.zeros(6), (4, 6), (0, 1))},
        sc.InvalidArgumentError,
        "places",
    ),
    "overlap": (
        {"v": SHARED[:24].reshape(4, 6), "w": SHARED[6:].reshape(4, 6)},
        sc.InvalidArgumentError,
        "overlap",
    ),
    "shared columns": ({"v": WIDE[:, :6], "w": WIDE[:, 4:]}, sc.InvalidArgumentError, "overlap"),
    "gaps in a solid one": (
        {"v": WIDE.reshape(-1)[:24].reshape(4, 6), "w": WIDE[::-1, 4:]},
        sc.InvalidArgumentError,
        "overlap",
    ),
}


def test_many_columns_are_not_compared_in_pairs(tmp_path, monkeypatch):
    values, fused = np.arange(1800.0).reshape(3, 600), np.zeros((3, 600))
    sc.save(path := tmp_path / "columns.safetensors", {f"{n}": values[:, n] for n in range(600)})
    monkeypatch.setattr(np, "shares_memory", lambda *_: pytest.fail("a pair was compared"))
    sc.load(path, into={f"{n}": fused[:, n] for n in range(600)})
    assert np.array_equal(fused, values)


def test_overlap_is_found_exactly_where_numpy_finds_it():
    chance, memory, outcomes = random.Random(0), np.zeros(130, "f4"), set()

    def some_view():
        rows = memory[chance.randrange(10) :][:120].reshape(chance.choice([(10, 12), (12, 10)]))
        top, left = chance.randrange(9), chance.randrange(10)
        return rows[top :: chance.randint(1, 3), left :: chance.randint(1, 2)][:4, :2]

    for _ in range(400):
        views = {f"{n}": some_view() for n in range(3)}
        imported = {name: targets.import_target(view) for name, view in views.items()}
        if len(set(map(targets.place_of, imported.values()))) < 3:
            continue
        overlap = any(np.shares_memory(*two) for two in itertools.combinations(views.values(), 2))
        outcomes.add(overlap)
        with pytest.raises(sc.InvalidArgumentError) if overlap else contextlib.nullcontext():
            targets.last_writers(imported)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("stored", "asked"),
    [
        ("_orig_mod.w", "w"),
        ("state_dict.module.w", "w"),
        ("w", "module.w"),
        ("layers.0._orig_mod.w", "layers.0.w"),
    ],
)
def test_a_name_that_differs_by_a_prefix_is_shown(path, stored, asked):
    sc.save(path, {"layers.0.v": W, "ww": W, stored: W})
    with pytest.raises(sc.InvalidArgumentError, match=f"It has '{stored}'"):
        sc.load(path, names=[asked])


def test_targets_that_interleave_are_not_taken_for_overlapping(tmp_path):
    sc.save(path := tmp_path / "fused.safetensors", {"q": W, "k": -W})
    fused = np.zeros((4, 12), np.float32)
    sc.load(path, into={"q": fused[:, :6], "k": fused[:, 6:], "tied": fused[::-1, 6:].T})
    assert np.array_equal(fused, np.hstack([W, -W]))


@pytest.mark.parametrize(("into", "error", "message"), WRONG.values(), ids=WRONG)
def test_a_wrong_target_is_refused_before_any_is_written(small, into, error, message):
    first, into = np.zeros((4, 6), np.float32), into() if callable(into) else into
    with leaks_nothing(), pytest.raises(error, match=message):
        sc.load(small, into={"v": first, **into})
    assert not first.any()
    assert not SHARED.any()


@pytest.mark.parametrize(
    ("slices", "error"),
    [
        ({"wv": 0}, sc.InvalidArgumentError),
        ({"w": 4}, sc.OutOfBoundsError),
        ({"w": [0, 1]}, sc.InvalidArgumentError),
        ([0], sc.InvalidArgumentError),
    ],
)
def test_a_wrong_slice_is_refused(small, slices, error):
    with pytest.raises(error, match=r"'wv?'|must be a dict"):
        sc.load(small, slices=slices)


def test_a_refused_load_gives_the_buffer_back(small):
    data = bytearray(5)
    with pytest.raises(sc.DTypeMismatchError) as held:
        sc.load(small, into={"w": data})
    data.append(1)
    assert held.value.got == "float32"


def test_into_obeys_the_guards(path, monkeypatch):
    monkeypatch.setattr(workers, "usable_cores", lambda: 4)
    array, storage, other = noise((20 * MIB,), "uint8"), sc.zeros(20 * MIB, "uint8"), np.zeros(1)
    sc.save(path, {"first": [1.0], "w": array})
    with storage.reading(), pytest.raises(sc.BorrowError):
        sc.load(path, into={"first": other, "w": storage})
    assert not other.any()
    loader = threading.Thread(target=sc.load, args=(path,), kwargs={"into": {"w": storage}})
    with storage.reading() as seen:
        loader.start()
        loader.join(0.2)
        assert loader.is_alive()
        assert not seen.any()
    loader.join()
    storage.fill(0)
    with storage.writing() as seen:
        sc.load(path, into={"w": storage})
        assert np.array_equal(seen, array)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("count", [1000, 100_000])
def test_a_checkpoint_larger_than_a_spilling_limit_loads(device, path, dtype, count):
    arrays = {str(n): np.arange(count, dtype=np.float32) + n for n in range(8)}
    sc.save(path, arrays)
    if device != "cpu":
        sc.set_limit(device, sc.memory_stats(device).allocated_bytes + 12 * count, spill=True)
    tensors = sc.load(path, device, dtype)
    assert all(np.array_equal(tensors[name].to_numpy(), arrays[name]) for name in arrays)
    sc.load(path, into={"0": tensors["1"], "1": tensors["0"]})
    assert tensors["0"].to_numpy()[0] == 1


def test_a_load_with_no_room_to_convert_on_the_card_does_not_wait_for_any(
    simulator, path, monkeypatch
):
    sc.save(path, {"w": np.arange(1000, dtype=np.float32)})
    sc.set_limit("cuda:0", sc.memory_stats("cuda:0").allocated_bytes + 12_000, spill=True)
    try:
        monkeypatch.setattr(gc, "collect", lambda: pytest.fail("it tried every way to make room"))
        assert sc.load(path, "cuda:0", "float64")["w"].to_numpy()[-1] == 999
    finally:
        sc.set_limit("cuda:0", None)


def test_into_comes_after_work_that_is_queued_on_its_target(simulator, small):
    on_device, pinned = sc.zeros(24, device="cuda:0"), sc.zeros(24, pinned_for="cuda:0")
    simulator.delay()
    with sc.stream("cuda:0"):
        on_device.fill(-1)
        pinned.copy_from(on_device, non_blocking=True)
    sc.load(small, into={"w": on_device, "v": pinned})
    sc.synchronize()
    assert (on_device.tobytes(), pinned.tobytes()) == (W.tobytes(), (W + 1).tobytes())

"""Saving writes standard safetensors from any device, and never harms the old file."""

import errno
import io
import os
import signal
import stat
import struct
import threading

import numpy as np
import pytest

import storage_core as sc
from storage_core._checkpoint import atomic, snapshots
from storage_core._copy import streaming
from storage_core._memory.guards import GuardSet
from tests.checkpoint import commits
from tests.checkpoint.samples import (
    MIB,
    contents,
    every_dtype,
    leaks_nothing,
    noise,
    oracle,
    oracle_contents,
)
from tests.support.parts import MINILM, need_checkpoint, need_device, need_module
from tests.support.processes import run_python


@pytest.fixture
def old_file_survives(path):
    """Put a file at `path`, and check after the test that it is whole and alone."""
    path.write_bytes(b"old")
    yield
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


@pytest.fixture(params=["unnamed", "named"])
def _either_temporary_file(request, monkeypatch):
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def test_safetensors_reads_every_dtype_that_we_save(device, path):
    tensors = {name: sc.astensor(array, device=device) for name, array in every_dtype().items()}
    sc.save(path, tensors, metadata={"auteur": "Zoë"})
    assert oracle_contents(path) == contents(every_dtype())
    with oracle.safe_open(path, "numpy") as file:
        assert file.metadata() == {"auteur": "Zoë"}


def test_a_saved_file_keeps_the_order_and_maps_without_a_copy(path):
    sc.save(path, every_dtype())
    before = sc.memory_stats("cpu").allocated_bytes
    tensors = sc.load(path, mmap=True)
    assert list(tensors) == list(every_dtype())
    assert sc.memory_stats("cpu").allocated_bytes == before


def test_a_real_checkpoint_survives_the_round_trip(device, path):
    original = need_checkpoint(MINILM)
    sc.save(path, sc.load(original, device))
    assert oracle_contents(path) == oracle_contents(original)


def test_views_and_repeated_tensors_are_saved_in_logical_order(device, path):
    def views(x):
        return {
            "x": x,
            "again": x,
            "T": x.T,
            "stepped": x[::-1, 1::2],
            "row": x[2],
            "one": x[1, 1, ...],
        }

    array = noise((5, 7), "int16")
    sc.save(path, views(sc.astensor(array, device=device)))
    assert oracle_contents(path) == contents(sc.load(path)) == contents(views(array))


def test_large_tensors_are_saved_through_one_bounded_buffer(device, path):
    array = noise((5, MIB + 1), "float32")
    tensor = sc.astensor(array, device=device)
    sc.empty_cache()
    sc.reset_peak("cpu")
    host, before = sc.memory_stats("cpu"), sc.memory_stats(device)
    sc.save(path, {"w": tensor})
    extra = sc.memory_stats("cpu").peak_bytes - host.peak_bytes
    assert extra + sc.memory_stats(device).pinned_bytes - before.pinned_bytes <= 8 * MIB
    sc.save(path, {"w": tensor, "T": tensor.T})
    assert oracle_contents(path) == contents({"w": array, "T": array.T})


def test_values_may_be_any_data(path):
    torch = need_module("torch")
    data = {
        "list": ([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]])),
        "bytes": (b"ab", np.array([97, 98], np.uint8)),
        "number": (1.5, np.array(1.5)),
        "big-endian": (np.array([1, 2], ">f4"), np.array([1, 2], "f4")),
        "broadcast": (np.broadcast_to(np.int8(3), (2, 2)), np.full((2, 2), 3, np.int8)),
        "storage": (sc.asstorage([1, 2, 3])[1:], np.array([2, 3])),
        "torch": (torch.ones(2, 3, dtype=torch.bfloat16).T, np.ones((3, 2), "bfloat16")),
    }
    sc.save(path, {name: given for name, (given, _) in data.items()})
    assert oracle_contents(path) == contents({name: array for name, (_, array) in data.items()})


def test_a_save_waits_for_a_download_into_its_source(simulator, path):
    source = sc.asstorage(np.arange(9), device="cuda:0")
    pinned = sc.zeros(9, "int64", pinned_for="cuda:0")
    simulator.delay()
    pinned.copy_from(source, non_blocking=True)
    sc.save(path, {"w": pinned})
    assert oracle_contents(path) == contents({"w": np.arange(9)})


def test_a_tensor_that_another_thread_fills_is_saved_whole(path):
    storage, stop = sc.zeros(20 * MIB, "uint8"), threading.Event()

    def keep_filling():
        value = 0
        while not stop.wait(0.001):
            storage.fill(value := (value + 1) % 256)

    thread = threading.Thread(target=keep_filling)
    thread.start()
    try:
        sc.save(path, {"w": storage})
    finally:
        stop.set()
        thread.join()
    saved = sc.load(path)["w"].numpy()
    assert saved.min() == saved.max()


@pytest.mark.parametrize("background", [False, True])
def test_tensors_that_a_thread_updates_together_are_saved_at_one_step(
    device, path, monkeypatch, background
):
    tensors = {f"t{n}": sc.zeros(4, "int32", device=device) for n in range(8)}
    module, name = (snapshots, "copy_guarded") if background else (streaming, "send")
    write = getattr(module, name)

    def step():
        with sc.native(write=list(tensors.values())):
            for tensor in tensors.values():
                tensor.fill(1)

    def write_and_let_the_step_try(*arguments):
        write(*arguments)
        if not thread.ident:
            thread.start()
        thread.join(0.02)

    thread = threading.Thread(target=step)
    monkeypatch.setattr(module, name, write_and_let_the_step_try)
    saving = sc.save(path, tensors, background=background)
    if background:
        saving.result()
    thread.join()
    assert [tensor.storage.tolist() for tensor in sc.load(path).values()] == [[0] * 4] * 8
    assert [tensor.tolist() for tensor in tensors.values()] == [[1] * 4] * 8


@pytest.mark.pure_python
def test_a_save_takes_each_guard_once(path, monkeypatch):
    """Each further one would be weighed against all the tensors of any writer that waits."""
    tensors = {name: sc.zeros(4, device=need_device("opencl:0")) for name in "abc"}
    acquire, reads = GuardSet.acquire, []

    def counting(guards, timeout):
        reads.extend(guards.reads)
        acquire(guards, timeout)

    monkeypatch.setattr(GuardSet, "acquire", counting)
    sc.save(path, tensors)
    assert len(reads) == len(tensors)


def test_a_save_leaves_spilled_tensors_where_they_are(path):
    tensors = {name: sc.asstorage([1, 2], device=need_device("opencl:0")) for name in "ab"}
    sc.spill(list(tensors.values()))
    sc.save(path, tensors)
    assert all(tensor.is_spilled for tensor in tensors.values())
    assert oracle_contents(path) == contents(dict.fromkeys("ab", np.array([1, 2])))


@pytest.mark.parametrize("suffix", ["pt", "PTH", "bin", "ckpt", "npy", "npz", "gguf", "onnx"])
def test_the_suffix_of_another_format_is_refused(tmp_path, suffix):
    with pytest.raises(sc.InvalidArgumentError, match=r"End the name with \.safetensors"):
        sc.save(tmp_path / f"model.{suffix}", {"w": [1]})
    assert not os.listdir(tmp_path)


@pytest.mark.skipif(not hasattr(os, "setxattr"), reason="needs extended attributes")
def test_a_replaced_file_keeps_its_access_list_and_attributes(path):
    # The owner and user 1234 may read and write, and the owning group nothing.
    entries = [(1, 6, -1), (2, 6, 1234), (4, 0, -1), (16, 6, -1), (32, 0, -1)]
    access = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    attributes = {"system.posix_acl_access": access, "user.run": b"7"}
    sc.save(path, {})
    try:
        for name, value in attributes.items():
            os.setxattr(path, name, value)
    except OSError as error:
        pytest.skip(f"this file system has no access lists: {error}")
    sc.save(path, {"w": [1]})
    assert {name: os.getxattr(path, name) for name in attributes} == attributes


@pytest.mark.posix("groups")
def test_a_group_that_cannot_be_kept_does_not_pass_its_rights_on(path, monkeypatch):
    sc.save(path, {})
    old = list(path.stat())
    old[stat.ST_MODE], old[stat.ST_GID] = stat.S_IFREG | 0o664, old[stat.ST_GID] + 1
    monkeypatch.setattr(atomic, "_status", lambda _: os.stat_result(old))
    monkeypatch.delattr(os, "fchown")
    sc.save(path, {"w": [1]})
    assert path.stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize(
    ("tensors", "metadata", "error", "message"),
    [
        ({"__metadata__": [1]}, None, sc.InvalidArgumentError, "reserves the name __metadata__"),
        ({3: [1], "3": [2]}, None, sc.InvalidArgumentError, "both be stored as '3'"),
        ({"\ud800": [1]}, None, sc.InvalidArgumentError, "Unicode"),
        ({"a": [1], "z": np.array([1j])}, None, sc.UnsupportedDTypeError, "'z'.*complex128"),
        ({"w": object()}, None, sc.UnsupportedDTypeError, "'w'.*not data"),
        ({"w": sc.empty(0, device="meta")}, None, sc.MetaStorageError, "'w'"),
        (np.ones(2), None, sc.InvalidArgumentError, "must be a dict"),
        ({}, {"storage_core.tree": ""}, sc.InvalidArgumentError, "reserved"),
        ({}, {"step": 3}, sc.InvalidArgumentError, "strings to strings"),
    ],
)
@pytest.mark.usefixtures("old_file_survives")
def test_what_the_format_cannot_hold_is_refused(path, tensors, metadata, error, message):
    with pytest.raises(error, match=message):
        sc.save(path, tensors, metadata=metadata)


@pytest.mark.usefixtures("old_file_survives")
def test_a_header_that_no_reader_would_accept_is_refused(path):
    with pytest.raises(sc.InvalidArgumentError, match="100 MB"):
        sc.save(path, {}, metadata={"notes": "x" * 10**8})


@pytest.mark.posix("mkfifo")
def test_a_path_that_cannot_be_a_checkpoint_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, error in (
        ("", IsADirectoryError),
        ("absent/model.safetensors", FileNotFoundError),
        ("model.safetensors.index.json", sc.InvalidArgumentError),
        ("pipe", sc.InvalidArgumentError),
    ):
        with pytest.raises(error, match=tmp_path.name):
            sc.save(tmp_path / name, {})
    assert os.listdir(tmp_path) == ["pipe"]


@pytest.mark.usefixtures("old_file_survives", "_either_temporary_file")
def test_a_failed_download_leaves_the_old_file(simulator, path):
    tensors = {name: sc.zeros(9, device="cuda:0") for name in "ab"}
    failing = simulator.failing(2, only="memcpyAsync")
    with leaks_nothing("cuda:0"), failing, pytest.raises(sc.BackendError):
        sc.save(path, tensors)


@pytest.mark.usefixtures("old_file_survives", "_either_temporary_file")
def test_a_disk_that_is_found_full_at_the_sync_leaves_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with leaks_nothing(), pytest.raises(OSError, match=f"No space.*{path.name}"):
        sc.save(path, {"w": [1]})


@pytest.mark.parametrize("action", ["SIG_IGN", "SIG_DFL"])
@pytest.mark.usefixtures("old_file_survives")
@pytest.mark.posix("fork and a limit on file sizes")
def test_a_write_that_fails_or_kills_midway_leaves_the_old_file(path, action):
    status = errno.EFBIG if action == "SIG_IGN" else -signal.SIGXFSZ
    program = f"""
        import os, resource, signal, storage_core as sc
        save, tensors = sc.save, {{"w": bytes(2**21)}}
        if not (child := os.fork()):
            signal.signal(signal.SIGXFSZ, signal.{action})
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
            try:
                save({str(path)!r}, tensors)
            except OSError as error:
                os._exit(error.errno)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert int(run_python(program).stdout) == status


@pytest.mark.usefixtures("_either_temporary_file")
@pytest.mark.posix("permission bits")
def test_a_new_file_obeys_the_umask_and_a_replaced_one_keeps_its_permissions(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = tmp_path / f"{'é' * 120}.safetensors"
    umask = os.umask(0o027)
    try:
        sc.save(f"~/{path.name}", {})
    finally:
        os.umask(umask)
    assert path.stat().st_mode & 0o777 == 0o640
    path.chmod(0o600)
    sc.save(path, {"w": [1]})
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.posix("symbolic links")
def test_saving_over_a_link_leaves_its_target_alone(tmp_path, path):
    (tmp_path / "blob").write_bytes(b"shared")
    path.symlink_to("blob")
    sc.save(path, {"w": [1]})
    assert list(sc.load(path)) == ["w"]
    assert (tmp_path / "blob").read_bytes() == b"shared"


def test_a_path_that_ends_in_a_slash_is_refused(tmp_path):
    with pytest.raises(sc.InvalidArgumentError, match="folder"):
        sc.save(f"{tmp_path}/out/", {"w": [1]})
    assert not list(tmp_path.iterdir())


def test_a_small_save_and_load_need_little_scratch(path):
    sc.set_limit("cpu", sc.memory_stats("cpu").allocated_bytes + 2**16)
    try:
        sc.save(path, {"w": sc.astensor([[1.0, 2.0], [3.0, 4.0]]).T})
        assert sc.load(path, dtype="float16")["w"].storage.tolist() == [1, 3, 2, 4]
    finally:
        sc.set_limit("cpu", None)


def test_an_open_file_is_written_from_where_it_stands_and_left_open(path):
    class Trickle(io.RawIOBase):
        """Takes little at a time and cannot seek, like a socket."""

        def writable(self):
            return True

        def write(self, data):
            return taken.write(data[:7])

    taken, arrays = io.BytesIO(), every_dtype()
    taken.write(b"before")
    sc.save(Trickle(), arrays)
    with open(path, "wb") as file:
        sc.save(file, arrays)
        assert taken.getvalue() == b"before" + path.read_bytes()
    assert oracle_contents(path) == contents(arrays)


def test_what_cannot_be_written_is_refused(path):
    path.write_bytes(b"old")
    with open(path, "rb") as reading:
        for target, options, message in (
            (reading, {}, '"wb"'),
            (io.StringIO(), {}, '"wb"'),
            (io.BytesIO(), {"max_shard_size": 1}, "not an open file"),
            ("http://127.0.0.1/a.safetensors?secret", {}, "safetensors is a URL that can only be"),
            (path, {"storage_options": {"key": "k"}}, "is for URLs"),
            (path, {"progress": 1}, "progress must be"),
        ):
            with pytest.raises(sc.InvalidArgumentError, match=message):
                sc.save(target, {"w": [1]}, **options)
    assert path.read_bytes() == b"old"


def test_any_file_system_of_fsspec_takes_files_and_folders(tmp_path):
    memory, url = need_module("fsspec").filesystem("memory"), f"memory://{tmp_path}"
    for number, size in enumerate([commits.SHARDED, commits.SINGLE, commits.SHARDED] * 2):
        commits.save(url, number, size)
        with pytest.raises(ZeroDivisionError):
            commits.save(url, 9, size, progress=lambda done, total: 1 / (total - done))
        assert (commits.version(url), commits.strays(url)) == (number, [])
    sc.save(f"{url}/one.safetensors", every_dtype())
    assert contents(sc.load(f"{url}/one.safetensors")) == contents(every_dtype())
    memory.rm(url, recursive=True)

"""What a load or a save does about other writers, other users and the caller's buffers."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

import storage_core as sc
from tests.checkpoint.samples import MIB, leaks_nothing, write_shards
from tests.support.processes import run_python

is_root = hasattr(os, "geteuid") and os.geteuid() == 0
as_root = pytest.mark.skipif(not is_root, reason="only root can act for other users")


def test_a_save_to_a_missing_folder_gives_the_buffer_back(tmp_path):
    data = bytearray(8)
    with pytest.raises(FileNotFoundError) as held:
        sc.save(tmp_path / "missing" / "model.safetensors", {"w": data})
    data.append(1)
    assert "missing" in str(held.value)


@pytest.mark.posix("a limit on file sizes")
def test_a_save_that_fails_midway_gives_the_buffer_back(path):
    import resource

    data, limits = bytearray(MIB), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as held:
            sc.save(path, {"w": data})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    data.append(1)
    assert held.value.filename == str(path)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, RuntimeError])
def test_a_save_that_any_error_stops_gives_the_buffer_back(path, monkeypatch, kind):
    def fail(descriptor):
        raise kind("stopped")

    data = bytearray(8)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(kind) as held:
        sc.save(path, {"w": data})
    data.append(1)
    assert held.value.args == ("stopped",)


def test_a_failed_save_leaves_the_frames_of_the_error_being_handled(tmp_path):
    def train(step):
        raise ValueError

    try:
        train(7)
    except ValueError as error:
        with pytest.raises(FileNotFoundError):
            sc.save(tmp_path / "missing" / "model.safetensors", {})
        frame = error.__traceback__.tb_next.tb_frame
    assert frame.f_locals == {"step": 7}


@pytest.mark.parametrize("name", ["shard", "model.safetensors.index.json"])
def test_a_file_overwritten_in_place_during_the_load_is_refused(tmp_path, name):
    def overwrite(done, total):
        with open(tmp_path / "shard", "r+b") as file:
            file.seek(-8, os.SEEK_END)
            file.write(bytes(8))

    # Repeated, since a write can follow the last within one tick of the file system's clock.
    for _ in range(10):
        write_shards(tmp_path, {"shard": {"w": np.ones(2)}})
        with leaks_nothing(), pytest.raises(sc.FileFormatError, match=r"shard: .* changed while"):
            sc.load(tmp_path / name, progress=overwrite)


@pytest.mark.posix("a time of the last change")
@pytest.mark.parametrize("is_open", [False, True])
def test_an_overwrite_that_restores_the_size_and_time_is_refused(path, is_open):
    def overwrite(done, total):
        status = path.stat()
        with open(path, "r+b") as file:
            file.seek(-8, os.SEEK_END)
            file.write(bytes(8))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    sc.save(path, {"w": [1, 2]})
    with open(path, "rb") as file, pytest.raises(sc.FileFormatError, match="changed while"):
        sc.load(file if is_open else path, progress=overwrite)


@pytest.mark.posix("fork")
def test_forked_workers_read_a_checkpoint_on_a_file_object_or_are_refused(path):
    run_python(f"""
        import gzip, io, os, tempfile, numpy as np, storage_core as sc
        sc.save({str(path)!r}, {{str(n): np.full(3000, n) for n in range(16)}})
        data = open({str(path)!r}, "rb").read()
        temporary, packed = tempfile.NamedTemporaryFile(), tempfile.TemporaryFile()
        temporary.write(data)
        packed.write(gzip.compress(data))
        packed.seek(0)

        def work(checkpoint):
            try:
                for n in list(range(16)) * 10:
                    assert (checkpoint.load(names=str(n))[str(n)].numpy() == n).all()
            except sc.InvalidArgumentError as error:
                return 2 if "forked" in str(error) else 1
            return 0

        files = open({str(path)!r}, "rb"), temporary, io.BytesIO(data), gzip.open(packed)
        for file, expected in zip(files, (0, 0, 0, 2)):
            checkpoint, children = sc.Checkpoint(file), []
            positions = [os.lseek(f.fileno(), 0, 1) for f in (files[0], temporary, packed)]
            for _ in range(3):
                children.append(os.fork() or os._exit(work(checkpoint)))
            for child in children:
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == expected
            for shared, position in zip((files[0], temporary, packed), positions):
                assert os.lseek(shared.fileno(), 0, 1) == position
            assert work(checkpoint) == 0
    """)


@pytest.mark.posix("to rename an open file")
def test_a_file_that_is_renamed_or_made_read_only_during_the_load_is_read(path):
    def tidy(done, total):
        if not done:
            path.rename(path.with_name("old")).chmod(0o400)

    sc.save(path, {"w": [1, 2]})
    assert sc.load(path, progress=tidy)["w"].storage.tolist() == [1, 2]


@as_root
def test_a_save_by_root_keeps_the_owner_and_group(path):
    sc.save(path, {})
    os.chown(path, 1234, 5678)
    sc.save(path, {"w": [1]})
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


@as_root
@pytest.mark.parametrize(("groups", "group"), [([5678], 5678), ([], 4321)])
def test_a_save_by_another_user_keeps_the_group_if_they_are_in_it(groups, group):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        path = Path(folder, "model.safetensors")
        run_python(f"""
            import os, storage_core as sc
            sc.save({str(path)!r}, {{"old": [1]}})
            os.chown({str(path)!r}, 1234, 5678)
            os.setgroups({groups})
            os.setegid(4321)
            os.seteuid(4321)
            sc.save({str(path)!r}, {{"new": [1]}})
        """)
        assert (path.stat().st_uid, path.stat().st_gid) == (4321, group)
        assert list(sc.load(path)) == ["new"]

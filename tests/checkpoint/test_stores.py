"""Every kind of remote store is read widely, retried, interrupted and named as HTTP is."""

import gc
import gzip
import os
import signal
import threading
import time
import warnings

import numpy as np
import pytest

import storage_core as sc
from storage_core._checkpoint.sources import calls
from tests.checkpoint.samples import MIB, contents, noise
from tests.checkpoint.servers import serving
from tests.checkpoint.writers import write
from tests.support.parts import need_module
from tests.support.processes import run_python

ARRAYS = {"w": noise((2048, 256), "float32"), "n": noise((3,), "int64")}
# A setting that no signed URL can carry leaves the reading to s3fs.
STORES = {"signed s3": {}, "s3fs": {"requester_pays": True}}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr("storage_core._checkpoint.sources.client.PAUSES_SECONDS", (0.001,) * 3)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    (tmp_path / "bucket").mkdir()
    with serving(tmp_path) as server:
        server.file = write("safetensors", tmp_path / "bucket/model", ARRAYS)
        yield server


@pytest.fixture(params=STORES)
def store(request, server):
    """Give the arguments that load the server's file as an S3 object. It checks no signature."""
    if request.param == "http":
        return {"path": f"{server.url}/bucket/model"}
    need_module("s3fs")
    server.checks_token = False
    options = {"key": "made", "secret": "up", "endpoint_url": server.url, **STORES[request.param]}
    options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
    return {"path": "s3://bucket/model", "storage_options": options}


def is_long(request):
    first, _, last = (request.headers["Range"] or "=0-0").partition("=")[2].partition("-")
    return int(last) - int(first) > 2**16


@pytest.mark.parametrize("store", ["http", *STORES], indirect=True)
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_32_requests_are_under_way_at_once(server, store, dtype):
    weights = np.tile(ARRAYS["w"], (32, 1))
    sc.save(server.file, {"w": weights})
    all_here, waiting = threading.Barrier(32), iter(range(32))

    def answer(request):
        if is_long(request) and next(waiting, None) is not None:
            all_here.wait(10)

    server.answer = answer
    loaded = sc.load(**store, dtype=dtype)["w"]
    assert not all_here.broken
    assert loaded.tobytes() == sc.load(server.file, dtype=dtype)["w"].tobytes()


def test_a_target_that_only_this_thread_may_write_gets_several_requests(server):
    weights = np.tile(ARRAYS["w"], (4, 1))
    sc.save(server.file, {"w": weights})
    all_here, target = threading.Barrier(8), sc.empty(weights.size, "float32")
    server.answer = lambda request: is_long(request) and all_here.wait(10) is None
    with target.writing():
        sc.load(f"{server.url}/bucket/model", into={"w": target})
    assert target.tobytes() == weights.tobytes()


def test_a_wide_load_keeps_under_a_small_limit(server, device):
    sc.set_limit("cpu", sc.memory_stats("cpu").allocated_bytes + 5 * MIB // 4)
    try:
        loaded = sc.load(f"{server.url}/bucket/model", device, "float16")
    finally:
        sc.set_limit("cpu", None)
    assert contents(loaded) == contents(sc.load(server.file, dtype="float16"))


@pytest.mark.parametrize("fault", ["fails", "hangs up", "stalls"])
def test_a_passing_fault_is_overcome(server, store, fault, monkeypatch):
    if fault == "stalls":
        monkeypatch.setattr(calls, "STALL_SECONDS", 1)
        store["storage_options"]["config_kwargs"]["read_timeout"] = 1.5
    server.faults = [fault] * 2
    assert contents(sc.load(**store)) == contents(ARRAYS)


@pytest.mark.parametrize(("status", "error"), [(403, PermissionError), (429, OSError)])
def test_a_lasting_fault_gives_its_status(server, store, status, error):
    server.answer = lambda request: is_long(request) and (status,)
    with pytest.raises(error, match=f"s3://bucket/model cannot be read.*{status}") as held:
        sc.load(**store)
    assert type(held.value) is error
    assert "Signature" not in str(held.value)


def test_a_replaced_object_is_refused(server, store):
    with pytest.raises(sc.FileFormatError, match="changed while"):
        sc.load(**store, progress=lambda done, _: done or sc.save(server.file, ARRAYS))


@pytest.mark.parametrize("store", ["signed s3"], indirect=True)
def test_a_bucket_that_takes_no_signed_url_is_read_by_s3fs(server, store):
    server.answer = lambda request: "X-Amz-Signature" in request.path and (403,)
    assert contents(sc.load(**store)) == contents(ARRAYS)
    assert sum("X-Amz-Signature" in request for request in server.requests) == 1


@pytest.mark.posix("signals to a thread")
def test_ctrl_c_ends_a_load_that_waits_for_the_store(server, store):
    server.fault, sent = "stalls", []

    def interrupt():
        if server.stalled.acquire(timeout=30) and server.stalled.acquire(timeout=30):
            sent.append(time.monotonic())
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    thread = threading.Thread(target=interrupt)
    thread.start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            sc.load(**store)
        assert time.monotonic() - sent[0] < 10  # The store's own wait is longer.
    finally:
        server.fault = None
        thread.join()
        signal.signal(signal.SIGINT, previous)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_refused_the_parents_object(store):
    run_python(f"""
        import os, storage_core as sc
        file = sc.Checkpoint(**{store!r})
        if not (child := os.fork()):
            try:
                file.load()
            except sc.InvalidArgumentError:
                os._exit(0)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0 and len(file.load()) == 2
    """)


def test_a_dropped_checkpoint_hangs_up_quietly(server):
    threads = set(threading.enumerate())
    with warnings.catch_warnings(record=True, action="always") as caught:
        sc.Checkpoint(f"{server.url}/bucket/model").load()
        gc.collect()
    for handler in set(threading.enumerate()) - threads:
        handler.join(10)
        assert not handler.is_alive()
    assert not caught


def load_cached(server, cache):
    options = {cache: {"cache_storage": str(server.file.parent / "cache")}}
    return contents(sc.load(f"{cache}::{server.url}/bucket/model", storage_options=options))


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_a_cache_overcomes_a_fault_and_serves_the_next_load(server, cache):
    server.faults = ["hangs up"] * 2
    assert load_cached(server, cache) == contents(ARRAYS)
    server.sent = 0
    assert load_cached(server, cache) == contents(ARRAYS)
    assert server.sent < MIB


def test_a_cache_never_mixes_the_blocks_of_two_versions(server):
    url = f"blockcache::{server.url}/bucket/model"
    options = {"blockcache": {"cache_storage": str(server.file.parent / "cache")}}
    for version, names in ((1, ["a"]), (2, ["a", "b"])):
        sc.save(server.file, dict.fromkeys("ab", np.full(6 * MIB, version, np.uint8)))
        for tensor in sc.load(url, names=names, storage_options=options).values():
            assert (tensor.numpy() == version).all()


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_cache_takes_a_compressed_object(server, cache):
    body = gzip.compress(server.file.read_bytes(), 1)
    server.answer = lambda _: (200, {"Content-Encoding": "gzip"}, body)
    assert load_cached(server, cache) == contents(ARRAYS)


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
@pytest.mark.parametrize(
    ("status", "error"), [(403, PermissionError), (404, FileNotFoundError), (503, OSError)]
)
def test_a_cache_gives_the_true_status(server, cache, status, error):
    server.answer = lambda _: (status,)
    with pytest.raises(error, match=f"cannot be read.*{status}") as held:
        load_cached(server, cache)
    assert type(held.value) is error

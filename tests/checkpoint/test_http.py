"""HTTP gives the right bytes or the true cause, whatever the server does, and keeps secrets."""

import errno
import os
import signal
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import storage_core as sc
from storage_core._checkpoint import sources
from tests.checkpoint.samples import MIB, contents, noise, write_shards
from tests.checkpoint.servers import serving
from tests.checkpoint.writers import write
from tests.support.parts import need_module
from tests.support.processes import run_python

need_module("urllib3")
ARRAYS = {"w": noise((2048, 256), "float32"), "n": noise((3,), "int64")}
SIGNED = "?a=%2f%2F%27'[x]|::&b=http://c/d&rate=5%&signature=secret"


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr("storage_core._checkpoint.sources.client.PAUSES_SECONDS", (0.001,) * 3)


@pytest.fixture
def server(tmp_path):
    write("safetensors", tmp_path / "model", ARRAYS)
    with serving(tmp_path) as server:
        server.model = f"{server.url}/model"
        yield server


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def loads(url, **options):
    return contents(sc.load(url, storage_options=options)) == contents(ARRAYS)


def whole_chain(error):
    if error is None:
        return ""
    return f"{error} {error!r} {whole_chain(error.__cause__)} {whole_chain(error.__context__)}"


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("ignores ranges", OSError, "simplecache::"),
        ("sends another range", OSError, "sent the bytes from"),
        ("names no range", OSError, "no size"),
        ("misstates the length", OSError, "Content-Range"),
        ("compresses", OSError, "compresses"),
        ("sends nothing", ConnectionError, "hung up"),
        ("fails", OSError, "503"),
        ("has another version", sc.FileFormatError, "changed while.*mirrors"),
    ],
)
@pytest.mark.parametrize("kind", ["safetensors", "torch", "compressed npz"])
def test_a_lasting_fault_is_an_error_that_names_it(server, tmp_path, kind, fault, error, message):
    write(kind, tmp_path / "model", ARRAYS)
    server.fault = fault
    before = sc.memory_stats("cpu").allocated_bytes
    with pytest.raises(error, match=f"{server.model}.*{message}") as held:
        sc.load(server.model + SIGNED)
    assert "secret" not in whole_chain(held.value)
    assert sc.memory_stats("cpu").allocated_bytes == before


@pytest.mark.parametrize("fault", ["sends less", "hangs up", "sends nothing", "fails", "stalls"])
def test_a_passing_fault_is_overcome_without_fetching_a_byte_twice(server, tmp_path, fault):
    assert loads(server.model)
    needed, server.sent, server.faults = server.sent, 0, [fault] * 2
    assert loads(server.model, timeout=0.3 if fault == "stalls" else 15)
    assert server.sent == needed


@pytest.mark.parametrize(
    ("status", "error", "requests"),
    [(401, PermissionError, 1), (403, PermissionError, 1), (429, OSError, 4), (503, OSError, 4)],
)
def test_a_refused_shard_is_not_called_missing(server, tmp_path, status, error, requests):
    index = write_shards(tmp_path, {"shard": ARRAYS})
    server.answer = lambda request: request.path == "/shard" and (status,)
    with pytest.raises(OSError, match=f"shard cannot be read.*{status}") as held:
        sc.load(f"{server.url}/{index.name}")
    assert (type(held.value), server.requests.count("/shard")) == (error, requests)


def test_a_refused_connection_is_tried_again(server, monkeypatch):
    connect, refusals = socket.socket.connect, [errno.ECONNREFUSED] * 2

    def refuse_at_first(self, address):
        if refusals:
            raise OSError(refusals.pop(), "Connection refused")
        connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", refuse_at_first)
    assert loads(server.model)
    assert not refusals


def test_retry_after_is_obeyed_unless_it_is_too_long(server):
    answers, began = [(429, {"Retry-After": 1})], time.monotonic()
    server.answer = lambda _: answers and answers.pop()
    assert loads(server.model)
    assert time.monotonic() - began >= 1
    answers.append((503, {"Retry-After": 3600}))
    with pytest.raises(OSError, match="503"):
        sc.load(server.model)


@pytest.mark.parametrize("prefix", ["", "simplecache::"])
def test_no_error_and_no_log_of_ours_holds_a_query(server, closed_port, caplog, prefix):
    caplog.set_level("DEBUG", "urllib3")
    server.answer = lambda request: "forbidden" in request.path and (403,)
    for url in (f"{server.url}/absent", f"{server.url}/forbidden", f"{closed_port}/model"):
        with pytest.raises(OSError, match="cannot be read") as held:
            sc.load(f"{prefix}{url}?name=it's a&signature=secret")
        assert "secret" not in whole_chain(held.value) + caplog.text
    assert prefix or type(held.value) is ConnectionError


def test_a_url_and_its_redirect_are_sent_as_given_and_credentials_stay_home(server, tmp_path):
    with serving(tmp_path) as front:
        front.token = "Bearer made-up"
        front.answer = lambda _: (302, {"Location": f"{server.url}/m%6fdel{SIGNED}"})
        assert loads(f"{front.url}/a%2Fb{SIGNED}#part", headers={"Authorization": front.token})
    assert set(front.requests) == {f"/a%2Fb{SIGNED}"}
    assert set(server.requests) == {f"/m%6fdel{SIGNED}"}
    assert {headers["Accept-Encoding"] for headers in server.headers} == {"identity"}
    assert any(headers["If-Match"] for headers in server.headers)


def test_a_circle_of_redirects_ends(server):
    server.answer = lambda _: (307, {"Location": "model"})
    with pytest.raises(OSError, match="redirects more than"):
        sc.load(server.model)


def test_the_options_of_fsspec_keep_their_meaning(server):
    server.token = "Basic dXNlcjpwQHNz"
    assert loads(server.model.replace("://", "://user:p%40ss@"))
    assert loads(server.model, client_kwargs={"headers": {"authorization": server.token}})
    options = {"auth": ("user", "p@ss"), "cookies": {"a": "b"}, "params": {"c": "d"}}
    assert loads(server.model, http=options, block_size=0)
    assert (server.requests[-1], server.headers[-1]["Cookie"]) == ("/model?c=d", "a=b")


def test_the_proxy_of_the_environment_is_used(server, closed_port, monkeypatch):
    for name in ("no_proxy", "NO_PROXY", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTP_PROXY", server.url.replace("://", "://user:p%40ss@"))
    assert loads(f"{closed_port}/model{SIGNED}")
    assert set(server.requests) == {f"{closed_port}/model{SIGNED}"}
    assert server.headers[0]["Proxy-Authorization"] == "Basic dXNlcjpwQHNz"
    monkeypatch.setenv("HTTP_PROXY", closed_port)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert loads(server.model)


@pytest.mark.posix("openssl")
@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_https_checks_the_certificate_and_resumes(server, tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    address = "-addext", "subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), *address, "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with serving(tmp_path, tls) as secure:
        with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
            sc.load(f"{secure.url}/model")
        secure.faults = ["hangs up"]
        secure.answer = lambda _: len(secure.requests) == 2 and time.sleep(0.25)
        assert loads(f"{secure.url}/model", ssl=ssl.create_default_context(cafile=certificate))
        assert loads(f"{secure.url}/model", ssl=False)


def test_an_empty_file_is_called_empty(server, tmp_path):
    (tmp_path / "model").write_bytes(b"")
    with pytest.raises(sc.FileFormatError, match="empty"):
        sc.load(server.model)


def test_32_threads_read_one_file_at_once(server, tmp_path):
    folder, name = sources.locate(server.model, None)
    source, data, all_here = folder.open(name), bytearray(2 * MIB), threading.Barrier(32)
    server.answer = lambda _: all_here.wait(30) is None

    def read(start):
        part = memoryview(data)[start : start + 2**15]
        source.read_into([part[:5], part[5:]], start)

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(read, range(0, len(data), 2**15)))
    source.close()
    assert data == (tmp_path / "model").read_bytes()[: len(data)]


@pytest.mark.posix("signals to a thread")
def test_ctrl_c_ends_a_load_whose_threads_all_wait_for_the_server(server, tmp_path):
    sc.save(tmp_path / "model", {"w": np.zeros(40 * MIB, np.uint8)})
    server.fault = "stalls"

    def interrupt():
        if server.stalled.acquire(timeout=30) and server.stalled.acquire(timeout=30):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    thread = threading.Thread(target=interrupt)
    thread.start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        # Only a load that stops its other threads ends before the test's own time limit.
        with pytest.raises(KeyboardInterrupt):
            sc.load(server.model, storage_options={"timeout": 3600})
    finally:
        thread.join()
        signal.signal(signal.SIGINT, previous)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_share_a_checkpoint_with_their_parent(server):
    run_python(f"""
        import os, storage_core as sc
        file = sc.Checkpoint({server.model!r})
        whole = file.load()["w"]

        def is_wrong(rows):
            parts = {{n: file.load(slices={{"w": n}})["w"] for n in rows}}
            return any(part.tobytes() != whole[n].tobytes() for n, part in parts.items())

        children = [os.fork() or os._exit(is_wrong(range(n, 30, 3))) for n in range(2)]
        assert not is_wrong(range(2, 30, 3))
        assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]
    """)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_use_its_parents_connection(server):
    clients = set()
    server.answer = lambda request: clients.add(request.client_address)
    run_python(f"""
        import storage_core as sc
        from tests.ipc.forking import in_child
        file = sc.Checkpoint({server.model!r})
        file.load(names="n")
        in_child(lambda: file.load(names="n"))
        file.load(names="n")
    """)
    assert len(clients) == 2

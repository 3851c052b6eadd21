"""Loading at the speed of the disk or the link: a file that is not cached, HTTP and S3."""

import http.client
import importlib.util
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.numpy
import safetensors.torch

import storage_core as sc
from benchmarks.harness import MIB, Job, measure
from tests.checkpoint.page_cache import cached_bytes, evict
from tests.checkpoint.seaweedfs import serving_s3
from tests.checkpoint.servers import serving_apart
from tests.checkpoint.slow_link import behind_slow_link

REQUESTS = 32


def run(report):
    # Not in the usual temporary folder, which may be in memory.
    with tempfile.TemporaryDirectory(dir=".") as folder:
        path = Path(folder, "model.safetensors").resolve()
        report.section("512 MiB that are not in the page cache")
        from_disk(report, write(path, 512))
        report.section("256 MiB over a link with 30 ms a request and 25 MB/s a connection")
        from_http(report, write(path, 256))
        from_s3(report, path)


def write(path, mebibytes):
    random, shape = np.random.default_rng(0), (2048, 2048)
    arrays = {f"w{n}": random.random(shape, np.float32) for n in range(mebibytes // 16)}
    safetensors.numpy.save_file(arrays, path)
    return path


def from_disk(report, path):
    def evicted(call):
        return Job(call, setup=lambda: evict(path))

    if not hasattr(os, "O_DIRECT"):
        report.note("Left out: this system has no O_DIRECT.")
        return
    peers = {
        "numpy": evicted(lambda: safetensors.numpy.load_file(path)),
        "torch by pread": evicted(lambda: safetensors.torch.load_file(path, backend="pread")),
        "torch and clone": evicted(
            lambda: [t.clone() for t in safetensors.torch.load_file(path).values()]
        ),
    }
    ours = evicted(lambda: sc.load(path, direct=True))
    cold = Job(ours.call, setup=lambda: (evict(path), sc.empty_cache()))
    timings = measure({"ours": ours, "cold": cold, **peers}, rounds=7)
    theirs = {name: timings[name] for name in peers}
    report.ratio("load with direct=True", timings["ours"], theirs, target=3)
    report.ratio("load with direct=True, cold", timings["cold"], theirs)
    evict(path)
    ours.call()
    report.figure("the page cache grows by", cached_bytes(path) / MIB, "MiB", at_most=1)


def from_http(report, path):
    size = path.stat().st_size
    step = -(-size // REQUESTS)

    def plain_requests():
        result = memoryview(np.empty(size, np.uint8))

        def fetch(start):
            part = result[start : start + step]
            with closing(http.client.HTTPConnection(root.removeprefix("http://"))) as connection:
                wanted = {"Range": f"bytes={start}-{start + len(part) - 1}"}
                connection.request("GET", f"/{path.name}", headers=wanted)
                assert connection.getresponse().readinto(part) == len(part)

        with ThreadPoolExecutor(REQUESTS) as pool:
            list(pool.map(fetch, range(0, size, step)))
        return result

    with serving_apart(path.parent) as near, behind_slow_link(near) as root:
        url, peers = f"{root}/{path.name}", {f"{REQUESTS} plain range requests": plain_requests}
        report.compare("load a URL", lambda: sc.load(url), peers, target=0.5, rounds=5)
        report.compare(
            "load a URL as float16", lambda: sc.load(url, dtype="float16"), peers, rounds=5
        )


def from_s3(report, path):
    weed = shutil.which("weed", path=os.environ.get("PROGRAMS", ".nox/programs/bin"))
    if not (weed and importlib.util.find_spec("runai_model_streamer_s3")):
        report.note(
            "S3 is left out: it needs runai-model-streamer[s3], and the SeaweedFS that "
            "`nox -s checkpoints` installs."
        )
        return
    url, folder = f"s3://models/{path.name}", path.with_name("seaweedfs")
    folder.mkdir()
    with (
        serving_s3(os.path.abspath(weed), folder) as (system, options),
        behind_slow_link(options["endpoint_url"]) as root,
        mock.patch.dict(
            os.environ,
            AWS_ENDPOINT_URL=root,
            AWS_ACCESS_KEY_ID=options["key"],
            AWS_SECRET_ACCESS_KEY=options["secret"],
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
            RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0",
        ),
    ):
        from runai_model_streamer import SafetensorsStreamer

        def theirs():
            with SafetensorsStreamer() as streamer:
                streamer.stream_file(url)
                return dict(streamer.get_tensors())

        def ours():
            return sc.load(url, storage_options=options | {"endpoint_url": root})

        system.put(str(path), url)
        report.compare("load from S3", ours, {"Run:ai's streamer": theirs}, target=1, rounds=5)

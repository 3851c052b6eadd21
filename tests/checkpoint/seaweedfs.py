"""A real S3 server on loopback."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.parts import need_module

KEY, SECRET = "test-key", "test-secret"
PORTS = [
    f"-{part}.port{api}" for part in ("master", "volume", "filer", "s3") for api in ("", ".grpc")
]


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


@contextmanager
def serving_s3(weed, folder):
    """Start SeaweedFS with one bucket, and give its file system and the options that reach it."""
    s3fs = need_module("s3fs")
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = dict(zip(PORTS, free_ports(len(PORTS)), strict=True))
    command = [
        *(
            weed,
            "server",
            "-s3",
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
            f"-dir={folder}",
        ),
        # Without these it would listen on the outer address, and report to its makers.
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-s3.ip.bind=127.0.0.1", "-master.volumeSizeLimitMB=256"),
        "-volume.max=64",  # The default of 8 is too little room for the benchmark of saving.
        *(f"{flag}={port}" for flag, port in ports.items()),
    ]
    options = {
        "key": KEY,
        "secret": SECRET,
        "endpoint_url": f"http://127.0.0.1:{ports['-s3.port']}",
    }
    with pytest.MonkeyPatch.context() as patch, open(folder / "log", "w") as log:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 90
            while True:
                try:
                    socket.create_connection(("127.0.0.1", ports["-s3.port"])).close()
                    break
                except ConnectionRefusedError:
                    assert server.poll() is None, (folder / "log").read_text()
                    assert time.monotonic() < deadline, "SeaweedFS did not start"
                    time.sleep(0.2)
            system = s3fs.S3FileSystem(**options, skip_instance_cache=True)
            system.mkdir("models")
            yield system, options
        finally:
            server.kill()
            server.wait()

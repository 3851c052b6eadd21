"""Spread a checkpoint over the OpenCL devices of Dask workers, and pass it round between them.

    python dask_workers.py                       two workers on this machine, of which one is killed
    python dask_workers.py --scheduler ADDRESS   the workers of your own cluster

Needs the extras `dask` and `pocl` or `opencl`, safetensors and huggingface_hub, on the workers too.
The first run downloads 270 MB to each machine.
"""

# mypy: allow-untyped-calls
from __future__ import annotations

import argparse
import os
import re
import signal

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which safetensors needs)
from distributed import Client, Future, LocalCluster, get_worker
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import storage_core as sc

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Share = dict[str, sc.Tensor]


def checkpoint() -> str:
    return hf_hub_download(MODEL, "model.safetensors")


def own_device() -> str:
    """A worker named 1 or "gpu-1" takes its machine's second device, and any other the first."""
    number = re.search(r"(?:^|-)(\d+)$", str(get_worker().name))
    return f"opencl:{number[1] if number else 0}"


def load_share(names: list[str]) -> Share:
    return sc.load(checkpoint(), own_device(), names=names)


def send(share: Share) -> Share:
    """A tensor is restored to the device that it was on, so one that changes device goes as cpu."""
    return {name: tensor.cpu() for name, tensor in share.items()}


def receive(share: Share) -> Share:
    return {name: tensor.to(own_device()) for name, tensor in share.items()}


def describe(share: Share) -> str:
    tensor = next(iter(share.values()))
    return f"worker {get_worker().name} has {len(share)} {tensor.dtype} tensors on {tensor.device}"


def check(client: Client, shares: list[Future[Share]]) -> None:
    expected = load_file(checkpoint())
    count = len(expected)
    for share in shares:
        for name, tensor in client.submit(send, share, pure=False).result().items():
            array = expected.pop(name)
            assert (tensor.shape, tensor.dtype) == (array.shape, array.dtype)
            assert tensor.tobytes() == array.tobytes()
    assert not expected
    print(f"{count} tensors came back bit for bit")


def pass_round(client: Client) -> list[Future[Share]]:
    """Have each worker load its share, and hand it to the next."""
    client.wait_for_workers(1)
    workers = list(client.nthreads())
    names = list(sc.load(checkpoint(), "meta"))  # Reads only the header.
    shares = []
    for rank, worker in enumerate(workers):
        # If a worker dies, another may do its work again.
        here = {"workers": [worker], "allow_other_workers": True}
        there = {**here, "workers": [workers[(rank + 1) % len(workers)]]}
        loaded = client.submit(load_share, names[rank :: len(workers)], **here)
        print("loaded:", client.submit(describe, loaded, **here).result())
        shares.append(client.submit(receive, client.submit(send, loaded, **here), **there))
        print("passed on:", client.submit(describe, shares[-1], **there).result())
    check(client, shares)
    return shares


def on_this_machine() -> None:
    os.environ.setdefault("POCL_DEVICES", "pthread pthread")  # Asks PoCL for two devices.
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client:
        shares = pass_round(client)
        os.kill(cluster.workers[0].pid, signal.SIGKILL)
        print("killed worker 0, and its share with it")
        check(client, shares)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Pass a checkpoint round between Dask workers.")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="use this cluster, and kill nothing")
    if address := parser.parse_args().scheduler:
        with Client(address) as remote:
            pass_round(remote)
    else:
        on_this_machine()

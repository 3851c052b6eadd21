"""Spread a checkpoint over the OpenCL devices of Dask workers, pass it round, and save it in parts.

    python dask_workers.py                       two workers on this machine, of which one is killed
    python dask_workers.py --scheduler ADDRESS   the workers of your own cluster

Needs the extras `dask` and `pocl` or `opencl`, safetensors and huggingface_hub, on the workers too.
The first run downloads 270 MB to each machine. On your own cluster, add `--folder`, a path or URL
that all the workers can reach, to have them save there.
"""

# mypy: allow-untyped-calls
from __future__ import annotations

import argparse
import os
import re
import signal
import tempfile

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which safetensors needs)
import numpy as np
from distributed import Client, Future, KilledWorker, LocalCluster, get_worker
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import storage_core as sc

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINED = "model.norm.weight"

Share = dict[str, sc.Tensor]


def checkpoint() -> str:
    return hf_hub_download(MODEL, "model.safetensors")


def own_device() -> str:
    """A worker named 1 or "gpu-1" takes its machine's second device if it has one, and so on."""
    number = re.search(r"(?:^|-)(\d+)$", str(get_worker().name))
    device = f"opencl:{number[1] if number else 0}"
    return device if sc.is_available(device) else "opencl:0"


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


def rows_of(rank: int, ranks: int) -> dict[str, slice]:
    """Give one of `ranks` workers its rows of each tensor."""
    with sc.Checkpoint(checkpoint()) as file:
        lengths = {name: info.shape[0] for name, info in file.items()}
    return {name: slice(n * rank // ranks, n * (rank + 1) // ranks) for name, n in lengths.items()}


def save_rows(folder: str, step: int, rank: int, ranks: int, *, dies: bool = False) -> object:
    """Save this worker's rows, and return the receipt. Each step of "training" sets one weight."""
    rows = rows_of(rank, ranks)
    with sc.Checkpoint(checkpoint()) as file:
        blocks = file.load(own_device(), slices=rows)
        blocks[TRAINED].fill(step)
        model = {
            name: sc.Part(block, file[name].shape, (rows[name].start, *[0] * (block.ndim - 1)))
            for name, block in blocks.items()
        }

    def progress(done: int, total: int) -> None:
        if dies and done > total // 2:
            os.kill(os.getpid(), signal.SIGKILL)

    return sc.save_parts(folder, {"model": model, "step": step}, progress=progress)


def resume_rows(folder: str, rank: int, ranks: int) -> int:
    """Load this worker's rows, whoever saved them. Check them, and return their step."""
    rows = rows_of(rank, ranks)
    slices = {f"model.{name}": key for name, key in rows.items()}
    state = sc.load(folder, own_device(), slices=slices, nested=True)
    expected = load_file(checkpoint())
    expected[TRAINED] = np.full_like(expected[TRAINED], state["step"])
    for name, key in rows.items():
        assert state["model"][name].tobytes() == expected[name][key].tobytes()
    return int(state["step"])


def resume(client: Client, folder: str, ranks: int) -> None:
    tasks = [client.submit(resume_rows, folder, rank, ranks, pure=False) for rank in range(ranks)]
    [step] = {task.result() for task in tasks}
    print(f"resumed from step {step} in {ranks} shares")


def save(client: Client, folder: str, step: int, ranks: int) -> None:
    tasks = [client.submit(save_rows, folder, step, rank, ranks) for rank in range(ranks)]
    sc.commit_parts(folder, [task.result() for task in tasks])
    print(f"saved step {step} in {ranks} shares")


def save_through_a_kill(client: Client, folder: str) -> None:
    receipt = client.submit(save_rows, folder, 2, 0, 2).result()
    try:
        client.submit(save_rows, folder, 2, 1, 2, dies=True).result()
    except KilledWorker:
        print("killed a worker while it saved step 2")
    resume(client, folder, 2)
    # Only the lost share is saved again. That also clears what the dead worker left.
    sc.commit_parts(folder, [receipt, client.submit(save_rows, folder, 2, 1, 2).result()])
    print("saved step 2 at the second try")


def on_this_machine() -> None:
    os.environ.setdefault("POCL_DEVICES", "pthread pthread")  # Asks PoCL for two devices.
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with tempfile.TemporaryDirectory() as folder, cluster, Client(cluster) as client:
        shares = pass_round(client)
        os.kill(cluster.workers[0].pid, signal.SIGKILL)
        print("killed worker 0, and its share with it")
        check(client, shares)
        del shares
        save(client, folder, 1, 2)
        cluster.scheduler.allowed_failures = 0  # Else Dask would run the deadly task again.
        save_through_a_kill(client, folder)
        cluster.scale(3)
        client.wait_for_workers(3)
        resume(client, folder, 3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Pass a checkpoint round between Dask workers.")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="use this cluster, and kill nothing")
    parser.add_argument("--folder", help="where the workers of that cluster save their parts")
    arguments = parser.parse_args()
    if arguments.scheduler:
        with Client(arguments.scheduler) as remote:
            count = len(pass_round(remote))
            if arguments.folder:
                save(remote, arguments.folder, 1, count)
                resume(remote, arguments.folder, count + 1)
    else:
        on_this_machine()

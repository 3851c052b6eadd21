"""Has `torch.distributed.checkpoint` write its folders: `python dcp_writer.py FOLDER`."""

import os
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

RANKS = 2


def weights():
    random = torch.Generator().manual_seed(0)
    return {
        "rows": torch.randn(601, 256, generator=random),
        "columns": torch.randn(5, 7, 3, generator=random).bfloat16(),
        "one_row": torch.arange(4).reshape(1, 4),
        "whole": torch.randn(3, 4, generator=random).T,
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
        "fp8.weight": torch.randn(6, 8, generator=random).to(torch.float8_e4m3fn),
        "fp8.weight_scale": torch.rand(6, 1, generator=random),
    }


def write_edited(folder):
    """Write an index for each field of the items, with that field changed in all of them."""
    edits = {
        "transform_descriptors": lambda place: ["stream.zstd/1"],
        "relative_path": lambda place: f"../torch/{place.relative_path}",
        "length": lambda place: place.length + 1,
    }
    (folder / "edited").mkdir()
    for field, edit in edits.items():
        metadata = pickle.loads((folder / "torch" / ".metadata").read_bytes())
        for place in metadata.storage_data.values():
            setattr(place, field, edit(place))
        (folder / "edited" / field).write_bytes(pickle.dumps(metadata))


def write(folder, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), world_size=RANKS, rank=rank)
    mesh, model = DeviceMesh("cpu", range(RANKS)), weights()
    axes = {"rows": 0, "columns": 1, "one_row": 0, "fp8.weight": 1, "fp8.weight_scale": 0}
    for name, axis in axes.items():
        model[name] = distribute_tensor(model[name], mesh, [Shard(axis)], src_data_rank=None)
    groups = [{"lr": 0.1, "betas": (0.9, 0.99), "fused": None}]
    rest = {"groups": groups, "step": 7, "pair": (torch.ones(2), "text")}
    dcp.save({"model": model, **rest}, checkpoint_id=folder / "torch")
    dcp.save({"w": model["columns"], "step": 7}, checkpoint_id=folder / "small")
    model["whole"] = model["whole"].contiguous()
    numbers = {name: 1 + number % 2 for number, name in enumerate(model)}
    for name, mapping in {"safetensors": None, "two_files": numbers}.items():
        writer = dcp.HuggingFaceStorageWriter(str(folder / name), mapping, save_distributed=True)
        dcp.save(model, storage_writer=writer)
    writer = dcp.HuggingFaceStorageWriter(str(folder / "small_safetensors"), save_distributed=True)
    dcp.save({"w": model["columns"]}, storage_writer=writer)
    dist.destroy_process_group()
    if not rank:
        write_edited(folder)
        save_file(
            {n: t.contiguous() for n, t in weights().items()}, folder / "expected.safetensors"
        )


if __name__ == "__main__":
    child = os.fork()  # Importing torch takes longer than all the rest.
    write(Path(sys.argv[1]), int(not child))
    os._exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

"""What each rank does in test_ranks.py. A rank that finds a fault exits with an error."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.placement_types import _StridedShard

import storage_core as sc
import storage_core.torch as sct
from docs.examples import torch_reshard

WHOLE = torch.arange(35.0 * 1024).reshape(5, 7, 1024)


def spread(whole, placement, ranks=None):
    mesh = DeviceMesh("cpu", ranks or range(dist.get_world_size()))
    return distribute_tensor(whole, mesh, [placement], src_data_rank=None)


def state(whole, axis):
    return {
        "sharded": spread(whole, Shard(axis)),
        "one_row": spread(whole[:1, :1, :4], Shard(axis)),
        "replicated": spread(whole, Replicate()),
        "on_one_rank": spread(whole[0, :, :4], Shard(0), [1]),
        "plain": [whole.clone()],
    }


def blocks_are_written_once(folder):
    rank = dist.get_rank()
    mine = state(WHOLE, 0) | {"step": 7, f"random{rank}": torch.tensor(rank)}
    sct.save(folder / "blocks", mine, metadata={"note": "kept"})
    with sc.Checkpoint(folder / "blocks") as checkpoint:
        assert checkpoint.metadata == {"note": "kept"}
    loaded = sct.load(folder / "blocks")
    assert all(
        torch.equal(t, WHOLE) for t in (loaded["sharded"], loaded["replicated"], *loaded["plain"])
    )
    assert torch.equal(loaded["on_one_rank"], WHOLE[0, :, :4])
    assert (loaded["random0"], loaded["random1"], loaded["step"]) == (0, 1, 7)
    assert sum(file.stat().st_size for file in (folder / "blocks").iterdir()) < 3.1 * WHOLE.nbytes


def saves_in_the_background_land_in_order(folder):
    weight, savings = spread(WHOLE.clone(), Shard(1)), []
    for _ in range(3):
        savings.append(sct.save(folder / "background", {"w": weight}, background=True))
        weight.add_(1)
        weight.full_tensor()  # The ranks go on talking meanwhile.
    assert [saving.result() for saving in savings] == [None] * 3
    assert torch.equal(sct.load(folder / "background")["w"], WHOLE + 2)


def a_failure_on_one_rank_is_raised_on_all(folder):
    def full_disk(done, total):
        if done and dist.get_rank() == 1:
            raise OSError("the disk is full")

    path, new = folder / "blocks", {"sharded": spread(WHOLE + 1, Shard(0))}
    with pytest.raises((OSError, sc.StorageError), match="the disk is full"):
        sct.save(path, new, progress=full_disk)
    with pytest.raises((OSError, sc.StorageError), match="the disk is full"):
        sct.save(path, new, progress=full_disk, background=True).result()
    for flaw in (object(), 1j):
        with pytest.raises(sc.StorageError, match="flaw"):
            sct.save(path, new | {"flaw": flaw if dist.get_rank() == 1 else 0})
    with pytest.raises(sc.StorageError, match="metadata"):
        sct.save(path, new, metadata={"step": 1})
    partial = DTensor.from_local(WHOLE, new["sharded"].device_mesh, [Partial()])
    for scattered in (partial, spread(WHOLE, _StridedShard(2, split_factor=2))):
        with pytest.raises(sc.InvalidArgumentError, match="one block"):
            sct.save(path, {"w": scattered})
    assert torch.equal(sct.load(path)["sharded"], WHOLE)


def rows_are_read_as_columns(folder):
    into = state(torch.zeros_like(WHOLE), 1)
    sct.load(folder / "blocks", into=into)
    for name, expected in state(WHOLE, 1).items():
        if name != "plain":
            assert torch.equal(into[name].to_local(), expected.to_local()), name
    with pytest.raises(sc.ShapeMismatchError):
        sct.load(folder / "blocks", into={"sharded": spread(WHOLE[:3], Shard(0))})


def a_sharded_model_is_filled(folder):
    for device in ("cpu", "meta"):
        model = torch.nn.Module()
        model.sharded = torch.nn.Parameter(spread(torch.zeros_like(WHOLE, device=device), Shard(1)))
        sct.load_model(model, folder / "blocks", strict=False)
        assert torch.equal(model.sharded.full_tensor(), WHOLE)


def a_rank_that_dies_is_noticed(folder):
    def die(done, total):
        if done and dist.get_rank() == 1:
            os._exit(0)  # With another status, the launcher would end the others itself.

    with pytest.raises(RuntimeError):
        sct.save(folder / "blocks", {"sharded": spread(WHOLE + 1, Shard(0))}, progress=die)
    assert torch.equal(sct.load(folder / "blocks")["sharded"], WHOLE)


def on_two(folder):
    run = torch_reshard.main(None, folder / "ours")
    dcp.save(run.state(), checkpoint_id=folder / "dcp")
    blocks_are_written_once(folder)
    saves_in_the_background_land_in_order(folder)
    a_failure_on_one_rank_is_raised_on_all(folder)
    a_rank_that_dies_is_noticed(folder)


def on_three(folder):
    torch_reshard.main(folder / "dcp", folder / "from_dcp")
    rows_are_read_as_columns(folder)
    a_sharded_model_is_filled(folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", sys.argv[-1], rank=rank, world_size=ranks)
    {2: on_two, 3: on_three}[ranks](Path(sys.argv[1]))

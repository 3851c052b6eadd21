"""Train a transformer under FSDP, and resume it on any number of ranks.

The folder to resume may also be one that torch.distributed.checkpoint wrote. On one machine:

    export GLOO_SOCKET_IFNAME=lo
    torchrun --master-addr 127.0.0.1 --nproc-per-node 2 torch_reshard.py --save run
    torchrun --master-addr 127.0.0.1 --nproc-per-node 3 torch_reshard.py --resume run --save run
"""

import argparse
import hashlib
import os

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import storage_core.torch as sct


class Run:
    def __init__(self):
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        self.model = torch.nn.TransformerEncoder(layer, 2)
        fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.step = 0

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def resume(self, folder):
        state = self.state()
        sct.load(folder, into=state)  # Each rank reads only its own blocks.
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        self.step = state["step"]

    def train(self, steps):
        for _ in range(steps):
            self.step += 1
            torch.manual_seed(1000 * self.step + dist.get_rank())
            batch = torch.randn(4, 8, 64)
            torch.nn.functional.mse_loss(self.model(batch), batch.roll(1, 1)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def show(self, what):
        """Print a digest of the whole weights and moments, which no sharding changes."""
        digest = hashlib.sha256()
        for weight in self.model.parameters():
            moments = self.optimizer.state[weight]
            for tensor in (weight, moments["exp_avg"], moments["exp_avg_sq"]):
                digest.update(tensor.full_tensor().detach().numpy())
        if dist.get_rank() == 0:
            print(f"{what} step {self.step}: {digest.hexdigest()[:16]}", flush=True)


def main(resume, save):
    run = Run()
    if resume:
        run.resume(resume)
        run.show("resumed")
    run.train(2)
    sct.save(save, run.state())  # All the ranks return after the commit, or all of them raise.
    run.show("saved")
    return run


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume", metavar="FOLDER")
    parser.add_argument("--save", metavar="FOLDER", required=True)
    parser.add_argument("--meet-at", default="env://", help="torch's init_method")
    arguments = parser.parse_args()
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", arguments.meet_at, rank=rank, world_size=ranks)
    main(arguments.resume, arguments.save)
    dist.destroy_process_group()

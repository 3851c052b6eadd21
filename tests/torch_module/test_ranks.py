"""Two ranks save DTensors and three resume them. ranks.py has the other checks."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.parts import need_module
from tests.support.processes import ROOT, run_python

need_module("torch")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")

EXAMPLE, RANKS = ROOT / "docs/examples/torch_reshard.py", Path(__file__).with_name("ranks.py")
# Importing torch takes a rank longer than its work, so these ranks are forked after that.
TWO_THEN_THREE = """
import os, runpy, sys
import pytest, torch._dynamo, torch.distributed.checkpoint.state_dict, torch.distributed.fsdp

def run(rank, ranks):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
    sys.argv[1:] = {folder!r}, {meeting!r} + str(ranks)
    runpy.run_path({script!r}, run_name="__main__")

for ranks in (2, 3):
    torch.multiprocessing.start_processes(run, (ranks,), ranks, start_method="fork")
"""


def digests(program):
    env = {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    return re.findall(r"^(\w+) (step .+)", run_python(program, env=env, timeout=240).stdout, re.M)


def torchrun(ranks, meeting, *command):
    """All the processes meet in files, since torch's TCP store listens on all addresses."""
    arguments = [
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={meeting}.agent"),
        *("--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *map(str, command)),
        *("--meet-at", meeting.as_uri()),
    ]
    return digests(f"from torch.distributed.run import main; main({arguments!r})")


def test_three_ranks_resume_what_two_saved_with_us_or_with_dcp(tmp_path):
    meeting = (tmp_path / "meeting").as_uri()
    program = TWO_THEN_THREE.format(script=str(RANKS), folder=str(tmp_path), meeting=meeting)
    (_, first), *from_dcp = digests(program)
    folders = "--resume", tmp_path / "ours", "--save", tmp_path / "ours"
    from_ours = torchrun(3, tmp_path / "second", EXAMPLE, *folders)

    assert dict(from_ours)["resumed"] == first
    assert dict(from_ours)["saved"].startswith("step 4")
    assert from_dcp == from_ours

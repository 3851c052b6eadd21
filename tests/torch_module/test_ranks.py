"""Under torchrun, two ranks save DTensors and three resume them. ranks.py has the other checks."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.parts import need_module
from tests.support.processes import ROOT, run_python

need_module("torch")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")

EXAMPLE, RANKS = ROOT / "docs/examples/torch_reshard.py", Path(__file__).with_name("ranks.py")


def torchrun(ranks, meeting, *command):
    """All the processes meet in files, since torch's TCP store listens on all addresses."""
    arguments = [
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={meeting}.agent"),
        *("--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *map(str, command)),
        *("--meet-at", meeting.as_uri()),
    ]
    env = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    program = f"from torch.distributed.run import main; main({arguments!r})"
    output = run_python(program, env=env, timeout=240).stdout
    return dict(re.findall(r"^(\w+) (step .+)", output, re.M))


def test_three_ranks_resume_what_two_saved_with_us_or_with_dcp(tmp_path):
    first = torchrun(2, tmp_path / "first", RANKS, tmp_path)
    folders = "--resume", tmp_path / "ours", "--save", tmp_path / "ours"
    from_ours = torchrun(3, tmp_path / "second", EXAMPLE, *folders)
    from_dcp = torchrun(3, tmp_path / "third", RANKS, tmp_path)

    assert from_ours["resumed"] == first["saved"]
    assert from_ours["saved"].startswith("step 4")
    assert from_dcp == from_ours

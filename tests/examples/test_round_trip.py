"""The example takes both real checkpoints through two OpenCL devices."""

import re

from tests.support.parts import (
    MINILM,
    SMOLLM,
    need_checkpoint,
    need_device,
    need_kernels,
    need_module,
)
from tests.support.processes import ROOT, run_python

EXAMPLE = ROOT / "docs" / "examples" / "round_trip.py"


def test_both_checkpoints_make_the_round_trip():
    need_module("safetensors")
    need_kernels("opencl:0")
    need_device("opencl:1")
    need_checkpoint(MINILM)
    need_checkpoint(SMOLLM)

    program = f"import runpy; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')"
    output = run_python(program, env={"HF_HUB_OFFLINE": "1"}).stdout

    assert re.findall(r"(\d+) tensors came back bit for bit", output) == ["104", "272"]
    assert re.findall(r"(\d+) tensors became float16", output) == ["103", "272"]
    assert len(re.findall(r" ([\d,]{10,}) bytes predicted on meta, \1 used", output)) == 2
    assert output.count("our own kernel negated 100 of") == 2

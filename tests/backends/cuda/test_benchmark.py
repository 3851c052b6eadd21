"""The CUDA benchmark runs on the simulator, and never passes for a measurement there."""

import re

import pytest

from benchmarks.harness import Report
from tests.support.parts import need_module


@pytest.mark.usefixtures("simulator")
def test_rehearsal_runs_every_race_and_reports_no_time_and_no_verdict(capsys):
    need_module("safetensors.torch")
    report = Report()
    need_module("benchmarks.cuda").run(report)
    output = capsys.readouterr().out
    assert "no GPU" in output
    assert "generated file" in output
    targets = re.findall(r"rehearsed, not measured.* ([\d.]+)x", output)
    assert targets == ["0.95", "0.95", "1.5", "0.95", "1", "3", "1.5", "1", "5", "0.9", "1", "1"]
    assert "±" not in output
    assert report.met == report.missed == []

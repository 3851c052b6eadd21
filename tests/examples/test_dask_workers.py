"""The example passes a real checkpoint between Dask workers' OpenCL devices, and saves it."""

import re

import numpy as np
import pytest

import storage_core as sc
from tests.ipc.clusters import local_cluster
from tests.support.parts import SMOLLM, need_checkpoint, need_device, need_module
from tests.support.processes import ROOT, run_python

EXAMPLE = ROOT / "docs" / "examples" / "dask_workers.py"


@pytest.fixture(autouse=True)
def _parts(monkeypatch):
    need_module("distributed")
    need_module("safetensors")
    need_device("opencl:1")
    need_checkpoint(SMOLLM)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def _small_model(tmp_path, monkeypatch):
    """Put a corner of each tensor of the model in a cache of its own, where the example looks."""
    with sc.Checkpoint(need_checkpoint(SMOLLM)) as file:
        corners = {name: (np.s_[:16],) * len(info.shape) for name, info in file.items()}
        tensors = file.load(slices=corners)
    repository, commit = tmp_path / "models--HuggingFaceTB--SmolLM2-135M-Instruct", "0" * 40
    for folder in ("refs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    sc.save(repository / f"snapshots/{commit}/model.safetensors", tensors)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))


def run_example(*arguments):
    output = run_python(
        f"""
        import runpy, sys
        sys.argv[1:] = {arguments!r}
        runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
    """,
        timeout=240,
    ).stdout
    steps = re.findall(r"(.+): worker (\d) has 136 bfloat16 tensors on opencl:\2", output)
    assert [step for step, _ in steps] == ["loaded", "passed on"] * 2, output
    assert "".join(worker for _, worker in steps) in ("0110", "1001"), output
    return output.splitlines()[4:]


@pytest.mark.usefixtures("_small_model")
def test_the_results_are_exact_before_and_after_a_worker_is_killed():
    exact = "272 tensors came back bit for bit"
    assert run_example() == [
        *(exact, "killed worker 0, and its share with it", exact),
        "saved step 1 in 2 shares",
        "killed a worker while it saved step 2",
        "resumed from step 1 in 2 shares",
        "saved step 2 at the second try",
        "resumed from step 2 in 3 shares",
    ]


def test_the_same_program_runs_on_a_cluster_that_it_is_given(tmp_path):
    with local_cluster() as cluster:
        ending = run_example("--scheduler", cluster.scheduler_address, "--folder", str(tmp_path))
    assert ending == [
        "272 tensors came back bit for bit",
        "saved step 1 in 2 shares",
        "resumed from step 1 in 3 shares",
    ]

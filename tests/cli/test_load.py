"""`storage-core load`: its output, its errors and its manners on a terminal."""

import io
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import storage_core as sc
from storage_core import _cli as cli
from storage_core._checkpoint import reading
from tests.checkpoint.writers import write_gguf
from tests.support.parts import MINILM, need_checkpoint, need_device, need_module


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def path(tmp_path):
    weights = np.resize(np.array([1.5, np.nan, -0.0, 1e9], np.float32), (3, 2**19))
    sc.save(tmp_path / "model.safetensors", {"weights": weights, "step": 7, "none": []})
    return tmp_path / "model.safetensors"


@pytest.fixture
def load(capsys):
    """Give a function that runs the command, and returns its status, output and errors."""
    return lambda *words: (cli.main(["load", *map(str, words)]), *capsys.readouterr())


def test_tensors_memory_and_speed_are_printed(load, path):
    status, output, errors = load(path)
    assert (status, errors) == (0, "")
    *table, summary = output.splitlines()
    assert [row.split()[:2] for row in table] == [
        ["weights", "float32"],
        ["step", "int64"],
        ["none", "float64"],
    ]
    assert table[0].endswith("6 MiB  [3, 524288]")
    assert re.fullmatch(r"3 tensors in 6 MiB \(6291520 bytes\) on cpu\. .* [\d.]+ GB/s\.", summary)


@pytest.mark.parametrize(
    ("options", "loaded"), [([], "uint8"), (["--dtype", "float16"], "float16")]
)
def test_a_variant_is_chosen_and_its_format_and_encodings_are_printed(load, path, options, loaded):
    gguf = need_module("gguf")
    blocks = gguf.quantize(np.ones((2, 64), np.float32), gguf.GGMLQuantizationType.Q8_0)
    write_gguf(path.with_name("model.Q8_0.gguf"), {"w": (blocks, "Q8_0")})
    status, output, _ = load(path.parent, "--variant", "Q8_0", "--verify", *options)
    assert status == 0
    assert re.match(rf"w  {loaded} .* from Q8_0 \[2, 64\]\n1 tensor .* Format: gguf\.", output)


def test_a_repository_of_the_hub_is_a_source(load):
    need_checkpoint(MINILM)
    assert "Dry run: 104 tensors" in load(f"hf://{MINILM}", "--device", "meta")[1]


def test_a_dry_run_prints_the_memory_of_the_real_load(load):
    folder = os.path.dirname(need_checkpoint(MINILM))
    dry, real = (load(folder, "--device", d, "--dtype", "float16")[1] for d in ("meta", "cpu"))
    assert "Dry run: 104 tensors" in dry
    assert "GB/s" not in dry
    assert re.search(r"\(\d+ bytes\)", dry)[0] in real


@pytest.mark.parametrize("device", ["cpu", "opencl:0", "wgpu:0", "cuda:0"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_verify_passes_a_right_load(load, path, device, dtype):
    status, output, _ = load(path, "--device", need_device(device), "--dtype", dtype, "--verify")
    assert status == 0
    assert output.endswith("Verified: every tensor matches the file.\n")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_verify_finds_one_wrong_element(load, path, monkeypatch, dtype):
    def faulty(*arguments, **options):
        monkeypatch.undo()
        tensors = sc.Checkpoint.load(*arguments, **options)
        tensors["weights"].storage[-1:].fill(2)
        return tensors

    monkeypatch.setattr(sc.Checkpoint, "load", faulty)
    status, output, errors = load(path, "--dtype", dtype, "--verify")
    assert status == 1
    assert "Verified" not in output
    assert "1 of 3 tensors differ from the file: ['weights']" in errors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "cdua"], "cuda"),
        (["--dtype", "float33"], "not a supported dtype"),
        (["--device", "meta", "--verify"], "no values to verify"),
    ],
)
def test_a_wrong_option_is_one_line(load, path, options, message):
    status, output, errors = load(path, *options)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert message in errors


def test_a_bad_or_missing_file_is_one_line(load, path):
    os.truncate(path, 999)
    for file, message in ((path, "truncated"), (path.with_name("absent"), "No such file")):
        status, output, errors = load(file)
        assert (status, output, errors.count("\n")) == (1, "", 1)
        assert message in errors


def test_names_are_escaped_for_any_terminal(path):
    sc.save(path, {"é\x1b[2J\n\x9b\u202e": [1]})
    result = subprocess.run(
        [sys.executable, "-m", "storage_core", "load", path],
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
        capture_output=True,
        timeout=120,
    )
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout.startswith(rb"\xe9\x1b[2J\n\x9b\u202e  int64")


def test_a_terminal_gets_a_bar_that_is_then_erased(load, path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    assert load(path)[0] == 0
    _, first, *_, last, blank, rest = terminal.getvalue().split("\r")
    assert first.endswith("   0% of 6 MiB")
    assert last.endswith("#] 100% of 6 MiB")
    assert (blank, rest) == (" " * len(last), "")


def test_ctrl_c_ends_the_load_with_one_line(load, path, monkeypatch):
    def interrupt(*arguments):
        signal.raise_signal(signal.SIGINT)
        return 0

    monkeypatch.setattr(reading, "_read", interrupt)
    monkeypatch.setattr(reading.workers, "usable_cores", lambda: 1)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert load(path) == (130, "", "storage-core: interrupted\n")
    finally:
        signal.signal(signal.SIGINT, previous)

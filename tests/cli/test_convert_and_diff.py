"""`storage-core convert` and `diff`, across formats."""

import argparse
import io
import sys

import numpy as np
import pytest

import storage_core as sc
from storage_core import _cli as cli
from tests.checkpoint.samples import MIB, contents, noise, oracle_contents
from tests.checkpoint.writers import KINDS, write, write_gguf
from tests.support.parts import need_module

ARRAYS = {"w": noise((6, 32), "float32"), "n": noise((3,), "int64")}


@pytest.fixture
def command(capsys):
    """Give a function that runs a command, and returns its status, output and errors."""
    return lambda *words: (cli.main(list(map(str, words))), *capsys.readouterr())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.fixture
def diff(command, tmp_path):
    def compare(a, b, *options):
        sc.save(tmp_path / "a", a)
        sc.save(tmp_path / "b", b)
        status, output, _ = command("diff", tmp_path / "a", tmp_path / "b", *options)
        return status, output.splitlines()

    return compare


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_converts_to_its_equal(command, tmp_path, out, kind):
    source = write(kind, tmp_path / "source", ARRAYS)
    status, output, errors = command("convert", source, out)
    assert (status, output[:16], errors) == (0, "Wrote 2 tensors,", "")
    assert oracle_contents(out) == contents(ARRAYS)
    assert command("diff", source, out) == (0, "Equal: 2 tensors.\n", "")


def test_a_torch_file_keeps_its_tree_and_its_names(command, tmp_path, out):
    torch = need_module("torch")
    settings = argparse.Namespace(lr=0.1, mask=torch.ones(2))
    state = {"model": {0: torch.ones(2, 3).T}, "step": 7, "args": settings, "z": (1j, np.ones(1))}
    torch.save(state, tmp_path / "a.pt")
    assert command("convert", tmp_path / "a.pt", out, "--dtype", "float16")[::2] == (0, "")
    assert list(sc.load(out)) == list(sc.load(tmp_path / "a.pt"))
    tree = sc.load(out, nested=True)
    assert (tree["model"][0].shape, tree["model"][0].dtype, tree["step"]) == ((3, 2), "float16", 7)
    assert (tree["args"].name, tree["args"].state["lr"]) == ("argparse.Namespace", 0.1)
    assert (tree["args"].state["mask"].tolist(), tree["z"][0]) == ([1, 1], 1j)


def test_our_own_tree_and_metadata_survive_sharding_and_decoding(command, tmp_path, out):
    layer = {"weight": sc.astensor([[2.0]], "float8_e4m3fn"), "weight_scale": np.float32([3])}
    sc.save(out, {"x": layer, "step": 7, "rng": [np.arange(3)]}, metadata={"run": "a"})
    words = ("--max-shard-size", "8B", "--dtype", "float32")
    assert command("convert", out, tmp_path / "folder", *words)[::2] == (0, "")
    with sc.Checkpoint(tmp_path / "folder") as file:
        tree = file.load(nested=True)
        assert (file.metadata, file._tree()["rng"][0].is_array) == ({"run": "a"}, True)
    assert (list(tree["x"]), tree["x"]["weight"].tolist(), tree["step"]) == (["weight"], [[6]], 7)


def test_an_encoding_is_not_dropped_unasked(command, tmp_path, out):
    gguf, source = need_module("gguf"), tmp_path / "a.gguf"
    values = np.arange(64, dtype="f4").reshape(2, 32)
    write_gguf(source, {"w": (gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0), "Q8_0")})
    status, _, errors = command("convert", source, out)
    assert (status, "Q8_0" in errors, "--dtype" in errors, out.exists()) == (1, True, True, False)
    assert command("convert", source, out, "--dtype", "float32")[0] == 0
    assert np.allclose(sc.load(out)["w"].numpy(), values, atol=0.3)
    assert command("diff", source, source)[0] == 0
    assert command("diff", source, out)[1].startswith("w: dtype Q8_0 against float32\n")
    with sc.Checkpoint(source) as before, sc.Checkpoint(out) as after:
        assert before.metadata.keys() == after.metadata.keys() != set()


def test_both_work_in_less_memory_than_one_tensor_and_draw_a_bar(tmp_path, out, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    array = np.zeros(40 * MIB, "uint8")
    np.save(tmp_path / "w.npy", array)
    array[-1] = 5
    sc.save(tmp_path / "other", {"w": array})
    sc.set_limit("cpu", sc.memory_stats("cpu").allocated_bytes + 20 * MIB)
    try:
        for words, status in (
            (["convert", tmp_path / "w.npy", out], 0),
            (["diff", out, tmp_path / "other"], 1),
        ):
            monkeypatch.setattr(sys, "stderr", Terminal())
            assert cli.main(list(map(str, words))) == status
            assert "100% of 40 MiB" in sys.stderr.getvalue()
    finally:
        sc.set_limit("cpu", None)


def test_each_kind_of_difference_is_named(diff):
    a = {"same": [np.nan, 0.0], "a\n": 1, "shape": [1], "dtype": [1.0], "big": [2**62, -(2**63)]}
    b = {"same": [-np.nan, -0.0], "b": 1, "shape": 1, "dtype": [3], "big": [2**62 + 1, -(2**63)]}
    assert diff(a | {"nan": 1.0}, b | {"nan": np.nan}) == (
        1,
        [
            "a\\n: only in A",
            "shape: shape [1] against []",
            "dtype: dtype float64 against int64, largest difference 2",
            "big: largest difference 1",
            "nan: largest difference nan",
            "b: only in B",
            "Different: 6 of 7 tensors.",
        ],
    )


@pytest.mark.parametrize(
    ("b", "options", "status"),
    [
        (101.0, ["--atol", "1"], 0),
        (101.0, ["--atol", "0.9"], 1),
        (101.0, ["--rtol", "0.01"], 0),
        (99.0, ["--rtol", "0.01"], 1),
        (np.inf, ["--rtol", "1"], 1),
    ],
)
def test_tolerances(diff, b, options, status):
    assert diff({"w": [100.0, np.inf]}, {"w": [b, np.inf]}, *options)[0] == status


def test_an_error_of_diff_has_the_status_2(command, out):
    assert command("diff", out, out)[0] == 2
    with pytest.raises(SystemExit, match="2"):
        command("diff", out, out, "--atol", "nan")

"""Folders that `torch.distributed.checkpoint` wrote from two gloo ranks, in both its layouts."""

import json
import random
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest

import storage_core as sc
from tests.checkpoint.samples import contents, leaks_nothing, oracle
from tests.checkpoint.servers import serving
from tests.checkpoint.test_damage import damaged
from tests.support.parts import need_module
from tests.support.processes import run_python

pytestmark = pytest.mark.posix("the two ranks are forked")

PREFIXES = {"torch": "model.", "safetensors": "", "two_files": ""}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    need_module("torch")
    folder, program = (
        tmp_path_factory.mktemp("dcp"),
        __file__.replace("test_distributed", "dcp_writer"),
    )
    subprocess.run([sys.executable, program, folder], check=True, timeout=200)
    return folder


@pytest.fixture(scope="module")
def arrays(written):
    return {name: t.numpy() for name, t in sc.load(written / "expected.safetensors").items()}


@pytest.fixture
def copy_of(written, tmp_path):
    return lambda name: shutil.copytree(written / name, tmp_path / name)


@pytest.mark.parametrize("layout", PREFIXES)
def test_each_tensor_is_whole(written, arrays, layout, device):
    expected = {PREFIXES[layout] + name: array for name, array in arrays.items()}
    if layout == "torch":
        expected["pair.0"] = np.ones(2, np.float32)
    with leaks_nothing(device), sc.Checkpoint(written / layout) as file:
        assert file.format == ("torch" if layout == "torch" else "safetensors")
        assert {n: i.shape for n, i in file.items()} == {n: a.shape for n, a in expected.items()}
        assert contents(file.load(device)) == contents(expected)


def test_torch_is_not_imported(written):
    run_python(f"""
        import sys, storage_core as sc
        assert sc.load({str(written / "torch")!r}, nested=True)["step"] == 7
        assert "torch" not in sys.modules
    """)


def test_the_tree_comes_back_with_its_plain_values(written, arrays):
    tree = sc.load(written / "torch", nested=True)
    assert contents(tree.pop("model")) == contents(arrays)
    ones, text = tree.pop("pair")
    assert (ones.numpy().tolist(), text) == ([1, 1], "text")
    assert tree == {"groups": [{"lr": 0.1, "betas": (0.9, 0.99), "fused": None}], "step": 7}
    with sc.Checkpoint(written / "small" / ".metadata") as file:
        assert file.metadata == {"step": 7}


@pytest.mark.parametrize("layout", ["torch", "safetensors"])
@pytest.mark.parametrize("lazy", [False, True])
def test_slices_cross_the_pieces_and_are_converted_and_decoded(written, arrays, layout, lazy):
    keys = {
        "rows": np.s_[::-7, 128:],
        "columns": np.s_[1, 2:6, None],
        "whole": np.s_[1:, ::2],
        "fp8.weight": np.s_[2:5, 3:],
    }
    expected = {name: arrays[name].astype("float32") for name in keys}
    expected["fp8.weight"] *= arrays["fp8.weight_scale"]
    slices = {PREFIXES[layout] + name: key for name, key in keys.items()}
    loaded = sc.load(written / layout, dtype="float32", names=slices, slices=slices, lazy=lazy)
    assert contents(loaded) == contents(
        {PREFIXES[layout] + name: expected[name][key] for name, key in keys.items()}
    )


@pytest.mark.parametrize("layout", ["torch", "safetensors"])
def test_a_server_sends_only_the_rows_that_are_needed(written, arrays, layout):
    need_module("urllib3")
    name = PREFIXES[layout] + "rows"
    with serving(written) as server, sc.Checkpoint(f"{server.url}/{layout}/") as file:
        before = server.sent
        rows = file.load(names=name, slices={name: np.s_[291:311]})[name]
        assert server.sent - before < 2 * arrays["rows"][291:311].nbytes
    assert rows.tobytes() == arrays["rows"][291:311].tobytes()


@pytest.mark.parametrize("layout", PREFIXES)
def test_no_file_can_be_missing(copy_of, layout):
    folder = copy_of(layout)
    for file in list(folder.iterdir()):
        data = file.read_bytes()
        file.unlink()
        cause = "never finished" if file.name == ".metadata" else "is missing|only the first rank"
        with leaks_nothing(), pytest.raises(sc.FileFormatError, match=cause):
            sc.load(folder, "meta")
        file.write_bytes(data)


def test_a_rank_between_two_others_cannot_be_missing(tmp_path):
    for rank in (1, 3):
        offsets = {"DCP_SHARDING_INFO": json.dumps({f"w{rank}": {"saved_offsets": [0]}})}
        name = f"shard-{rank:05}-model-00001-of-00001.safetensors"
        oracle.save_file({f"w{rank}": np.zeros(2)}, tmp_path / name, offsets)
    with pytest.raises(sc.FileFormatError, match=r"'shard-00002-\*' .* is missing"):
        sc.load(tmp_path)


def test_a_damaged_piece_fails_its_crc(copy_of):
    file = copy_of("torch") / "__0_0.distcp"
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(sc.FileFormatError, match=r"__0_0\.distcp.*CRC"):
        sc.load(file.parent)


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ("transform_descriptors", "compressed.*zstd"),
        ("relative_path", "leaves the folder"),
        ("length", "overlap"),
    ],
)
def test_an_index_that_we_cannot_follow_says_why(written, field, cause):
    with pytest.raises(sc.FileFormatError, match=cause):
        sc.load(written / "edited" / field)


def test_a_model_that_was_joined_beside_the_pieces_is_chosen(copy_of):
    sc.save((folder := copy_of("small")) / "model.safetensors", {"joined": [1]})
    assert list(sc.load(folder)) == ["joined"]


def loads(folder):
    try:
        with warnings.catch_warnings(action="ignore"), sc.Checkpoint(folder) as file:
            sizes = [tensor.storage.nbytes for tensor in file.load().values()]
            assert sizes == [info.nbytes for info in file.values()]
            assert isinstance(file.load(nested=True), dict)
            assert isinstance(file.metadata, dict)
    except sc.FileFormatError as error:
        message = str(error)
    else:
        return True
    assert message.startswith(str(folder))
    assert message.isprintable()
    assert len(message) < 2000
    return False


@pytest.mark.parametrize(
    "name",
    [
        "small/.metadata",
        "small/__1_0.distcp",
        "small_safetensors/shard-00002-model-00001-of-00001.safetensors",
    ],
)
@pytest.mark.parametrize("count", [100, pytest.param(10_000, marks=pytest.mark.soak)])
def test_any_damage_is_refused_or_harmless(copy_of, name, count, monkeypatch):
    monkeypatch.setattr("storage_core._checkpoint.sources.local._TICK", 0)
    folder, chance = copy_of(name.partition("/")[0]), random.Random(count)
    data, results = (file := folder.parent / name).read_bytes(), []
    assert loads(folder)
    for _ in range(count):
        file.write_bytes(damaged(data, chance))
        results.append(loads(folder))
    assert not all(results)

"""What `torch.save` wrote loads with torch's own values, and nothing in a file is run."""

import collections
import io
import os
import pickle
import pickletools
import tracemalloc
import zipfile

import numpy as np
import pytest

import storage_core as sc
from storage_core._base.dtypes import NAMES
from storage_core._checkpoint.formats import torch_tree, unpickling
from tests.checkpoint.samples import noise
from tests.checkpoint.writers import torch_archive, zipped
from tests.support.parts import need_module
from tests.support.processes import run_python

torch = need_module("torch")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@pytest.fixture(params=["zip", "legacy", "protocol 5"])
def save(request, path):
    options = {
        "legacy": {"_use_new_zipfile_serialization": False},
        "protocol 5": {"pickle_protocol": 5},
    }
    return lambda value: torch.save(value, path, **options.get(request.param, {})) or path


def assert_same(ours, theirs):
    assert list(ours) == list(theirs)
    for name, tensor in theirs.items():
        packed = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
        assert (f"torch.{ours[name].dtype}", ours[name].shape) == (str(tensor.dtype), tensor.shape)
        assert ours[name].tobytes() == packed.reshape(-1).view(torch.uint8).numpy().tobytes(), name


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_every_dtype_loads(save):
    bits = {name: torch.from_numpy(noise((3, 16), "bool").view("u1")) for name in NAMES}
    tensors = {name: value.view(getattr(torch, name)) for name, value in bits.items()}
    assert_same(sc.load(save(tensors)), tensors)


def test_views_of_one_storage_each_have_their_values(device, save):
    base, z = torch.arange(60.0).reshape(3, 4, 5), torch.randn(3, 2, dtype=torch.complex64)
    tagged = torch.nn.Parameter(base[0])
    tagged.note = "an attribute"
    tensors = {
        "base": base,
        "tied": base,
        "permuted": base.permute(2, 0, 1),
        "offset": base[1:, 2, ::2],
        "0-d": base[2, 3, 4],
        "empty": base[3:],
        "expanded": base[:, :1].expand(3, 7, 5),
        "windows": base.flatten().unfold(0, 4, 3),
        "parameter": tagged,
        "conjugated": z.conj().T,
        "negated": z.clone().conj().imag,
    }
    loaded = sc.load(save(tensors), device)
    assert_same(loaded, tensors)
    assert all(tensor.storage.is_unique for tensor in loaded.values())


def test_a_training_checkpoint_is_flattened(save):
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    plain = {
        "epoch": 2**70,
        "none": None,
        "raw": b"\0\xff",
        "seen": {1, "a"},
        "history": [0.5, [1j]],
        "shape": torch.Size([2, 3]),
        "best": np.float32(0.25),
        "step": np.int64(-7),
        "label": np.str_("é"),
        "empty": {},
    }
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "list": [torch.ones(1), (3, torch.zeros(2))],
        "milestones": collections.Counter([30]),
        "where": [torch.device("cuda:1"), torch.float16],
        **plain,
    }
    with sc.Checkpoint(save(state)) as file:
        expected = {
            "model.weight": model.weight,
            "optimizer.state.1.exp_avg": optimizer.state[model.bias]["exp_avg"],
            "list.1.1": torch.zeros(2),
        }
        assert_same(file.load(names=expected), expected)
        assert len(file) == 10
        assert {key: file.metadata[key] for key in plain} == plain
        assert type(file.metadata["best"]) is float
        assert file.metadata["optimizer.param_groups.0.betas"] == (0.9, 0.999)
        assert (file.metadata["list.1.0"], file.metadata["milestones.30"]) == (3, 1)
        assert file.metadata["where"] == ["cuda:1", "torch.float16"]


def test_a_bare_tensor_takes_the_stem_and_needs_no_torch(save):
    run_python(f"""
        import sys, storage_core as sc
        assert sc.load({str(save(torch.arange(3)))!r})["model"].storage.tolist() == [0, 1, 2]
        assert "torch" not in sys.modules
    """)


def test_long_doubles_become_python_numbers(save):
    with sc.Checkpoint(save({"loss": np.longdouble(1.5), "z": np.clongdouble(2j)})) as file:
        assert file.metadata == {"loss": 1.5, "z": 2j}
        assert list(map(type, file.metadata.values())) == [float, complex]


def test_tensors_with_one_dotted_name_are_numbered(save):
    file = save({"a": {0: torch.tensor(1), "0": torch.tensor(2)}, "a.0": torch.tensor(3)})
    assert {n: t.tolist() for n, t in sc.load(file).items()} == {"a.0": 1, "a.0#2": 2, "a.0#3": 3}
    tree = sc.load(file, nested=True)
    assert [t.tolist() for t in (tree["a"][0], tree["a"]["0"], tree["a.0"])] == [1, 2, 3]


def test_a_dtype_that_we_lack_blocks_no_other_tensor(path):
    pairs = torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    torch.save({"pairs": pairs, "w": torch.ones(1)}, path)
    assert list(sc.load(path, names="w")) == ["w"]
    with pytest.raises(sc.FileFormatError, match="'pairs' has the unsupported dtype float4"):
        sc.load(path)


def test_an_archive_that_was_zipped_again_or_is_big_endian_loads(path):
    base = torch.arange(12.0).reshape(3, 4)
    tensors = {"T": base.T, "row": base[1], "all": base}
    torch.save(tensors, path)
    members = members_of(path)
    members["model/byteorder"] = b"big"
    members["model/data/0"] = base.numpy().astype(">f4").tobytes()
    path.write_bytes(zipped(members, zipfile.ZIP_DEFLATED))
    assert_same(sc.load(path, mmap=True), tensors)


class Command:
    def __init__(self, line):
        self.line = line

    def __reduce__(self):
        return os.system, (self.line,)


def test_a_call_is_inert_and_nothing_runs(save, path, tmp_path):
    command = Command(f"touch {tmp_path}/ran")
    loaded = sc.load(save({"w": torch.ones(1), "x": command}), nested=True)["x"]
    assert (type(loaded), loaded.args, loaded.state) == (sc.Opaque, (command.line,), None)
    assert loaded.name == f"{os.system.__module__}.system"
    path.write_bytes(pickle.dumps(command))
    with pytest.raises(sc.FileFormatError, match=r"not one that torch\.save wrote"):
        sc.load(path)
    assert not (tmp_path / "ran").exists()


def test_a_whole_model_lists_its_state_dict(save):
    shared = torch.nn.BatchNorm1d(2)
    model = torch.nn.Sequential(
        torch.nn.Linear(1, 2, bias=False), shared, torch.nn.GRU(2, 2), shared
    )
    shared.__dict__["parent"] = model
    assert_same(sc.load(save(model)), model.state_dict())


def test_a_nested_into_says_how_to_name_its_targets(save):
    tree = {"model": {"weight": torch.ones(1)}}
    with pytest.raises(sc.InvalidArgumentError, match="must be flat"):
        sc.load(save(tree), into=tree)


def test_extra_state_in_a_state_dict_stops_no_tensor(save):
    class Scaled(torch.nn.Linear):
        def get_extra_state(self):
            return {"version": 2, "log": io.BytesIO(), "scales": [self.scale]}

    old, new = Scaled(2, 2), Scaled(2, 2)
    old.scale, new.scale = torch.ones(1), torch.zeros(1)
    sc.load(save(old.state_dict()), into=new.state_dict())
    assert (new.weight.tolist(), new.scale.item()) == (old.weight.tolist(), 1)


@pytest.mark.parametrize("prefix", [b"\3\0\0\0abc", b"my header\n"])
def test_bytes_before_an_archive_are_named_as_the_cause(save, path, prefix):
    path.write_bytes(prefix + save({"w": torch.ones(1)}).read_bytes())
    with pytest.raises(sc.FileFormatError, match="torch archive with other bytes before it"):
        sc.load(path)


def view(offset, shape, strides):
    """Return the opcodes of a view of storage `s`, which has four floats."""

    def value(item):
        return pickletools.optimize(pickle.dumps(item, 2))[2:-1]

    storage = b"(%bctorch\nFloatStorage\n%b%bK\4tQ" % tuple(map(value, ("storage", "s", "cpu")))
    geometry = b"".join(map(value, (offset, shape, strides)))
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + geometry + b"\x89}tR."


FOUR = np.arange(4, dtype="f4").tobytes()
DOUBLING = b")" + b"q\0h\0\x86" * 200
BLOB = b"c_codecs\nencode\nq\0X\0\0\1\0%bX\6\0\0\0latin1\x86q\1" % (b"a" * 2**16)
BAD = {
    "memo index": (b"\x80\2Nr\0\0\0\2.", "memo index"),
    "memo index in a zip": (torch_archive(b"Nr\xff\xff\xff\x7f."), "memo index"),
    "past its storage": (torch_archive(view(1, (2, 2), (2, 1)), s=FOUR), "runs past its storage"),
    "endless length": (torch_archive(view(0, (10**5000,), (1,)), s=FOUR), "2048 bits"),
    "negative stride": (torch_archive(view(3, (4,), (-1,)), s=FOUR), "strides"),
    "negative offset": (torch_archive(view(-1, (1,), (1,)), s=FOUR), "offset"),
    "expanded for ever": (torch_archive(view(0, (2**33,), (0,)), s=FOUR), "128 times"),
    "short storage": (torch_archive(view(0, (1,), (1,)), s=FOUR[:8]), "fewer than its 16"),
    "no storage": (torch_archive(view(0, (1,), (1,))), "missing"),
    "cut": (torch_archive(view(0, (1,), (1,)), s=FOUR)[:-9], "truncated"),
    "long string": (torch_archive(b"\x8d" + (2**62).to_bytes(8, "little")), "damaged"),
    "deep list": (torch_archive(b"]" * 200 + b"a" * 199 + b"."), "nested"),
    "deep key": (torch_archive(b"})" + b"\x85" * 10**4 + b"Ns."), "nested"),
    "doubling key": (torch_archive(b"}" + DOUBLING + b"Ns."), "nested"),
    "doubling value": (torch_archive(DOUBLING[:126] + b"."), "values"),
    "copies of a blob": (torch_archive(BLOB + b"h\0h\1R" * 10**4 + b"."), "too large"),
    "tall stack": (torch_archive(b"N" * 2**18 + b"."), "too large"),
    "state of a global": (torch_archive(b"ctorch\nSize\n}b."), "state"),
    "vast bytes": (torch_archive(b"c__builtin__\nbytearray\nJ\0\0\0\x7f\x85R."), "damaged"),
    "bytes as a storage": (torch_archive(b"C\5abcdeQ."), "bytes in place of a list"),
    "bytes as a size": (torch_archive(b"ctorch\nSize\nC\1a\x85R."), "bytes in place of a list"),
    "bytes as a set": (torch_archive(b"cbuiltins\nset\nC\1a\x85R."), "bytes in place of a list"),
    "flax": (
        b"\x81\xa6params\x81\xa4bias\xc7\x12\1\x93\x91\1\xa7float32\xc4\4abcd",
        "msgpack.*flax",
    ),
    "short array": (
        torch_archive(pickle.dumps(np.ones(1), 3)[2:].replace(b"K\1\x85", b"K\2\x85")),
        "NumPy array",
    ),
    "script": (zipped({"m/data.pkl": b"", "m/constants.pkl": b""}), "TorchScript"),
}


@pytest.mark.parametrize(("data", "cause"), BAD.values(), ids=BAD)
def test_a_bad_file_is_refused_with_its_cause(path, monkeypatch, data, cause):
    monkeypatch.setattr(unpickling, "MOST_STEPS", 2**19)
    monkeypatch.setattr(torch_tree, "_MOST_VALUES", 2**16)
    path.write_bytes(data)
    with pytest.raises(sc.FileFormatError, match=f"model.pt: .*{cause}"):
        sc.load(path)


def test_equal_long_strings_are_one_object_and_so_are_quick_to_compare(save):
    with sc.Checkpoint(save({name: "ab" * 500 + name[1] for name in ("a!", "b!")})) as file:
        assert file.metadata["a!"] is file.metadata["b!"]


def test_a_long_folder_name_is_not_copied_for_each_missing_storage(path):
    storages = (b"(U\7storagectorch\nByteStorage\nU\4%04dNK\0tQ" % key for key in range(1000))
    path.write_bytes(zipped({"m" * 60_000 + "/data.pkl": b"".join(storages) + b"."}))
    tracemalloc.start()
    try:
        with pytest.raises(sc.FileFormatError, match="missing"):
            sc.load(path)
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


def test_the_hand_made_view_is_sound_when_it_fits(path):
    path.write_bytes(torch_archive(view(0, (2, 2), (1, 2)), s=FOUR))
    assert sc.load(path)["model"].storage.tolist() == [0, 2, 1, 3]

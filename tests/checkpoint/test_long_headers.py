"""Long JSON is refused in bounded memory if it is bad, and loads if it is good."""

import json
import sys

import numpy as np
import pytest

import storage_core as sc
from tests.checkpoint.samples import MIB, oracle, pack
from tests.support.processes import run_python

EMPTY = b'{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'


def repeated(item):
    return (item + b",") * (29 * MIB // (len(item) + 1)) + item


def numbered(item, count):
    return b",".join(item % number for number in range(count))


def keys(value):
    """Make about 29 MiB of members with distinct keys."""
    block = numbered(b'"#%x":' + value, 4096)
    return b",".join(
        block.replace(b"#", b"%03x" % n) for n in range(29 * MIB // len(block) * 5 // 6)
    )


BALLOONS = {
    "a list of objects": ("model", lambda: b"[%b]" % repeated(b"{}")),
    "a tensor that is a list": ("model", lambda: b'{"w":[%b]}' % repeated(b"{}")),
    "a shape of lists": ("model", lambda: b'{"w":{"shape":[%b]}}' % repeated(b"[[]]")),
    "brackets in strings": ("model", lambda: b'{"w":[%b]}' % repeated(b'"[",[]')),
    "empty descriptions": ("model", lambda: b"{%b}" % keys(b"{}")),
    "metadata of lists": ("model", lambda: b'{"__metadata__":{%b}}' % keys(b"[]")),
    "an index of objects": ("index.json", lambda: b'{"metadata":[%b]}' % repeated(b"{}")),
    "an index of keys": ("index.json", lambda: b'{"weight_map":{%b}}' % keys(b"{}")),
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(("name", "make"), BALLOONS.values(), ids=BALLOONS)
def test_29_mib_of_tiny_values_are_refused_within_300_mib(tmp_path, name, make):
    path = tmp_path / name
    path.write_bytes(pack(make()) if name == "model" else make())
    program = f"""
        import storage_core as sc
        try:
            sc.load({str(path)!r})
        except sc.FileFormatError:
            print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    assert int(run_python(program).stdout) * 1024 < 300 * MIB
    path.unlink()


def test_many_tensors_with_any_names_load_in_order(path):
    arrays = {f'{n}é,"}}\\' + "\\" * (n % 3): np.full(1, n) for n in range(12_000)}
    sc.save(path, arrays, metadata={"config": json.dumps([{}] * 600_000)})
    tensors = sc.load(path)
    assert list(tensors) == list(arrays)
    assert [tensor.storage.tolist()[0] for tensor in tensors.values()] == list(range(12_000))


@pytest.mark.parametrize("form", [b'{%b,"w":%b}', b'{"v":%b,%b}'], ids=["first", "last"])
def test_metadata_may_have_any_number_of_keys(path, form):
    members = (b'"__metadata__": {%b}' % numbered(b'"%x":""', 510_000), EMPTY)
    path.write_bytes(pack(form % (members if form.startswith(b"{%") else members[::-1])))
    assert len(sc.load(path)) == 1


def test_a_key_that_long_metadata_repeats_is_refused_when_that_is_read(path):
    path.write_bytes(pack(b'{"__metadata__":{%b,"0":"x"}}' % numbered(b'"%x":""', 510_000)))
    with sc.Checkpoint(path) as file, pytest.raises(sc.FileFormatError, match="'0' twice"):
        _ = file.metadata


def test_an_index_of_200_000_tensors_loads(tmp_path):
    oracle.save_file({"7": np.ones(1)}, tmp_path / "shard")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(range(200_000), "shard")}))
    assert sc.load(index, names=["7"])["7"].storage.tolist() == [1]


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (b',"0":%b}' % EMPTY, "'0' is a duplicate"),
        (b",}", "not valid JSON"),
        (b"", "not valid JSON"),
        (b'}{"w":%b,"v":%b}' % (EMPTY, EMPTY), "not valid JSON"),
    ],
    ids=["repeated key", "stray comma", "unclosed", "two objects"],
)
def test_a_fault_at_the_end_of_a_long_header_is_found(path, ending, cause):
    path.write_bytes(pack(b"{" + numbered(b'"%d":' + EMPTY, 12_000) + ending))
    with pytest.raises(sc.FileFormatError, match=cause):
        sc.load(path)

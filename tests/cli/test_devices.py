"""`storage-core devices`."""

import json

import pytest

import storage_core as sc
from storage_core import backend
from storage_core._cli import main
from tests.support.plugins import write_distribution
from tests.support.spy import Spy
from tests.testing import right


@pytest.fixture
def kinds(install_backend):
    """A kind that works, and one with no driver."""

    def no_driver():
        raise RuntimeError("install\nlibmine")

    spy = Spy(install_backend, backend.Fill, backend.Streams, total_bytes=3 * 2**29)
    return spy.kind, install_backend(no_driver)


def test_the_text_gives_each_device_or_the_reason_for_none(kinds, capsys):
    working, broken = kinds
    assert main(["devices"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    first = lines.index(f"{working} (storage-core-{working})")
    assert lines[first + 1 : first + 5] == [
        f"{working}:0 first, 1.5 GiB",
        "Streams, Fill",
        f"{working}:1 second, 1.5 GiB",
        "Streams, Fill",
    ]
    assert any(f"storage-core-{broken}" in line and "install libmine" in line for line in lines)
    assert lines[0].startswith("cpu (")


def test_the_json_agrees_with_the_library(kinds, capsys):
    working, broken = kinds
    assert main(["devices", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert list(report) == list(sc.backends())
    listed = [device["device"] for entry in report.values() for device in entry["devices"]]
    assert listed == [*map(str, sc.devices()), "meta"]
    assert report[working]["devices"][1]["total_bytes"] == 3 * 2**29
    assert report[working]["devices"][1]["capabilities"] == ["Streams", "Fill"]
    assert report[broken] == {
        "available": False,
        "reason": sc.backends()[broken].reason,
        "distribution": f"storage-core-{broken}",
        "devices": [],
    }


def test_a_device_that_cannot_be_opened_is_explained_beside_its_sibling(install_backend, capsys):
    class Backend(right.Backend):
        def capability(self, index, protocol):
            if index == 0:
                raise RuntimeError("it fell off the bus")

    kind = install_backend(Backend)
    assert main(["devices"]) == 0
    text = capsys.readouterr().out
    assert "it fell off the bus" in text
    assert f"{kind}:1" in text


def test_a_long_device_name_stays_apart_from_its_description(tmp_path, monkeypatch, capsys):
    entry_points = "[storage_core.backends]\naccelerator = tests.testing.right:Backend\n"
    write_distribution(tmp_path, "long-name", entry_points)
    monkeypatch.syspath_prepend(tmp_path)
    main(["devices"])
    assert "accelerator:0 first" in capsys.readouterr().out

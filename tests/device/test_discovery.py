"""Finding plugins, and keeping the failure of one away from the rest."""

import sys
import time

import pytest

import storage_core as sc
from storage_core.testing.threads import together
from tests.support.plugins import write_distribution
from tests.testing import right

RIGHT = "tests.testing.right:Backend"


@pytest.fixture
def claim(tmp_path, monkeypatch):
    """Give a function that installs a distribution with one entry point."""

    def install(distribution, kind, target=RIGHT, folder="site"):
        text = f"[storage_core.backends]\n{kind} = {target}\n"
        write_distribution(tmp_path / folder, distribution, text)
        monkeypatch.syspath_prepend(tmp_path / folder)

    return install


def refusal(device):
    with pytest.raises(sc.DeviceUnavailableError) as caught:
        sc.empty(1, device=device)
    return caught.value


def test_a_plugin_is_listed_with_its_devices(install_backend):
    kind = install_backend(right.Backend)
    status, devices = sc.backends()[kind], sc.devices()
    assert (status.available, status.reason) == (True, None)
    assert [device.index for device in devices if device.kind == kind] == [0, 1]
    assert devices[0] == sc.Device("cpu")
    assert sc.Device("meta") not in devices


def test_a_plugin_starts_once_and_only_when_its_kind_is_used(install_backend):
    started = []

    def slow_backend():
        started.append(True)
        time.sleep(0.01)
        return right.Backend()

    kind, other = install_backend(slow_backend), install_backend(right.Backend)
    sc.zeros(1, device=other)
    refusal("no_such_kind")
    assert not started
    storages = []
    together(*[lambda: storages.append(sc.empty(1, device=kind))] * 4)
    assert len(started) == 1
    assert sc.memory_stats(kind).misses == len(storages) == 4


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise OSError('libmine.so is gone')", OSError),
        ("import a_module_that_is_gone", ModuleNotFoundError),
        ("def broken(:", SyntaxError),
        ("raise SystemExit('no driver')", SystemExit),
        ("Other = 1", AttributeError),
    ],
)
def test_a_plugin_that_cannot_be_imported_fails_alone(claim, tmp_path, monkeypatch, source, cause):
    claim("broken-plugin", "broken", "broken_plugin:Backend")
    (tmp_path / "site" / "broken_plugin.py").write_text(source)
    error = refusal("broken")
    assert isinstance(error.__cause__, cause)
    assert "broken-plugin" in str(error)
    status = sc.backends()["broken"]
    assert (status.available, status.reason) == (False, str(error))
    assert {device.kind for device in sc.devices()} & {"cpu", "broken"} == {"cpu"}
    sys.modules.pop("broken_plugin", None)


def test_a_missing_driver_is_explained_and_tried_again(install_backend):
    failures = [RuntimeError("no driver: install libmine")]

    class Backend(right.Backend):
        def devices(self):
            if failures:
                raise failures.pop()
            return super().devices()

    kind = install_backend(Backend)
    assert "no driver: install libmine" in str(refusal(kind))
    assert sc.zeros(1, device=kind).tolist() == [0]


@pytest.mark.parametrize(
    "content",
    [
        b"[console_scripts]\nno equals sign\n",
        b"[storage_core.backends]\nno equals sign\n",
        b"[storage_core.backends\n= =\n",
        b"[storage_core.backends]\n\xff\xfe\x00",
    ],
)
def test_a_strangers_malformed_entry_points_stop_nothing(
    install_backend, tmp_path, monkeypatch, content
):
    kind = install_backend(right.Backend)
    write_distribution(tmp_path / "site", "stranger", "")
    next(tmp_path.glob("site/*/entry_points.txt")).write_bytes(content)
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert sc.zeros(1, device=kind).tolist() == [0]
    assert sc.backends()["cpu"].available


def test_two_claims_to_one_kind_are_both_named(claim):
    claim("first-rival", "contested")
    claim("second-rival", "Contested")
    message = str(refusal("contested"))
    assert "first-rival" in message
    assert "second-rival" in message
    assert not sc.backends()["contested"].available


def test_one_distribution_in_two_folders_is_one_claim(claim):
    claim("seen-twice", "twice", "an_old_version:Backend", folder="system")
    claim("Seen_Twice", "twice", folder="user")
    assert sc.zeros(1, device="twice").tolist() == [0]


@pytest.mark.parametrize("kind", ["xpu", "my.device", "3d", "mine:0"])
def test_a_kind_that_no_device_can_name_is_reported_and_adds_no_device(claim, kind):
    before = sc.devices()
    claim("misnamed", kind)
    status = sc.backends()[kind]
    assert not status.available
    assert "misnamed" in status.reason
    assert "Rename" in status.reason
    assert sc.devices() == before


@pytest.mark.parametrize(("typo", "meant"), [("opncl", "opencl"), ("gpu", "cuda"), ("mta", "meta")])
def test_an_unknown_kind_suggests_the_nearest(typo, meant):
    assert f"Did you mean {meant!r}?" in str(refusal(typo))


def test_a_missing_index_lists_those_that_exist(install_backend):
    kind = install_backend(right.Backend)
    assert f"{kind}:0, {kind}:1" in str(refusal(f"{kind}:2"))

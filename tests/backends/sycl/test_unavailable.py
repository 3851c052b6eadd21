"""With no dpctl, runtime or device, the plugin says which in one line. This needs no SYCL."""

import pytest

import storage_core as sc
from storage_core._device.plugins import choose
from tests.support.parts import need_module
from tests.support.processes import run_python

need_module("storage_core_sycl")

PROGRAM = """
import storage_core as sc
from storage_core._cli import main

assert not sc.is_available("sycl")
assert main(["check", "sycl"]) == 1
assert sc.zeros(2).tolist() == [0, 0]
"""
WITHOUT_USM = """
class Device:
    has_aspect_usm_device_allocations = has_aspect_usm_host_allocations = False

get_devices = lambda: [Device()]
"""


@pytest.mark.parametrize(
    ("dpctl", "message"),
    [
        ("raise ModuleNotFoundError(name='dpctl')", "dpctl is not installed; install the extra"),
        ("raise ImportError('libsycl.so.9:\\nno such file')", "SYCL runtime (libsycl.so.9: no"),
        ("get_devices = list", "no SYCL device"),
        (WITHOUT_USM, "no SYCL device with unified shared memory"),
    ],
    ids=["no dpctl", "no runtime", "no device", "no USM"],
)
def test_what_is_missing_is_said_in_one_line(tmp_path, dpctl, message):
    (tmp_path / "dpctl.py").write_text(dpctl)
    (line,) = run_python(PROGRAM, path=[tmp_path]).stderr.splitlines()
    assert line.startswith("storage-core: The sycl backend of storage-core-sycl is unavailable: ")
    assert message in line


def test_a_missing_plugin_names_its_extra():
    with pytest.raises(sc.DeviceUnavailableError, match=r"the extra storage-core\[sycl\]"):
        choose("sycl", {})

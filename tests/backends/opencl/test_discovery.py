"""How devices are numbered, and what a user is told when there are none."""

from types import SimpleNamespace

import pytest

import storage_core as sc
from tests.support.parts import missing, need_module
from tests.support.processes import run_python

cl = need_module("pyopencl")
plugin = need_module("storage_core_opencl")


def platform_with(version="1.0", **types):
    sizes = {"global_mem_size": 4096, "max_mem_alloc_size": 1024}
    devices = [
        SimpleNamespace(name=name, type=type_, driver_version=version, **sizes)
        for name, type_ in types.items()
    ]
    return SimpleNamespace(name="working", get_devices=lambda: devices)


def fail(*_):
    raise cl.LogicError("the driver is not there")


def names_found(monkeypatch, *platforms):
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    return [info.name for info in plugin.OpenCLBackend().devices()]


def test_gpus_come_first_and_otherwise_the_order_is_kept(monkeypatch):
    cpu, gpu = cl.device_type.CPU, cl.device_type.GPU
    platforms = platform_with(a=cpu, b=gpu), platform_with(c=cpu, d=gpu | cl.device_type.DEFAULT)
    assert names_found(monkeypatch, *platforms) == ["b", "d", "a", "c"]


def test_the_pocl_wheel_comes_last_whatever_the_loaders_order(monkeypatch):
    cpu = cl.device_type.CPU
    platforms = platform_with("3.0-rc2", wheel=cpu), platform_with(system=cpu)
    assert names_found(monkeypatch, *platforms) == ["system", "wheel"]


def test_the_systems_driver_is_found_and_preferred_beside_the_pocl_wheel(device, tmp_path):
    need_module("pocl_binary_distribution")
    program = """
        import storage_core as sc
        for device in sc.devices():
            if device.kind == "opencl":
                print(sc.runtime(device).devices[0].platform.version)
    """
    (wheel,) = set(run_python(program, env={"OCL_ICD_VENDORS": str(tmp_path)}).stdout.splitlines())
    both = run_python(program).stdout.splitlines()
    if set(both) == {wheel}:
        missing("the system has no OpenCL driver")
    assert both[0] != wheel == both[-1]
    assert f"PoCL {plugin.discovery._WHEEL_POCL_VERSION} " in wheel


def test_a_broken_platform_does_not_hide_the_others(monkeypatch):
    broken = SimpleNamespace(name="broken", get_devices=fail)
    assert names_found(monkeypatch, broken, platform_with(a=cl.device_type.CPU)) == ["a"]
    with pytest.raises(RuntimeError, match="broken: the driver is not there"):
        names_found(monkeypatch, broken)


def test_no_platform_is_explained_in_one_line(monkeypatch):
    monkeypatch.setattr(cl, "get_platforms", fail)
    with pytest.raises(RuntimeError, match=r"^no OpenCL platform was found: .*pyopencl\[pocl\].*$"):
        plugin.OpenCLBackend().devices()


def test_a_runtime_without_devices_is_explained_and_cpu_still_works(device):
    if any("Portable" not in platform.name for platform in cl.get_platforms()):
        pytest.skip("only PoCL can be told to hide its devices")
    program = """
        import storage_core as sc
        status = sc.backends()["opencl"]
        assert not status.available
        assert sc.full(2, 3).tolist() == [3, 3]
        print(status.reason)
    """
    (reason,) = run_python(program, env={"POCL_DEVICES": "nothing"}).stdout.splitlines()
    assert "no OpenCL device was found (Portable Computing Language" in reason


def test_each_device_has_a_context_to_itself(device, peer):
    (first,), (second,) = sc.runtime(device).devices, sc.runtime(peer).devices
    assert first != second


def test_a_device_that_cannot_be_opened_leaves_the_other_usable(peer, install_backend, monkeypatch):
    kind, make_context = install_backend(plugin.OpenCLBackend), cl.Context

    def refuse_the_second(devices):
        if devices == sc.runtime(peer).devices:
            raise RuntimeError("the device is in exclusive use")
        return make_context(devices)

    sc.runtime(peer)
    monkeypatch.setattr(cl, "Context", refuse_the_second)
    assert sc.full(2, 7, "int8", f"{kind}:0").tolist() == [7, 7]
    with pytest.raises(sc.DeviceUnavailableError, match="exclusive use"):
        sc.empty(2, "int8", f"{kind}:1")

"""Which adapters become devices, and in what order."""

import os
from types import SimpleNamespace

import pytest

from tests.support.parts import need_module
from tests.support.processes import run_python

plugin = need_module("storage_core_wgpu")
wgpu = need_module("wgpu")


@pytest.fixture
def devices_among(monkeypatch):
    def devices(*descriptions):
        adapters = [
            SimpleNamespace(
                info={"device": name, "adapter_type": kind, "backend_type": api},
                limits={"max-buffer-size": 2**31 - 1},
            )
            for name, kind, api in descriptions
        ]
        monkeypatch.setattr(wgpu.gpu, "enumerate_adapters_sync", lambda: adapters)
        return [info.name for info in plugin.WgpuBackend().devices()]

    return devices


def test_real_gpus_come_first_and_each_only_once(devices_among):
    assert devices_among(
        ("Radeon", "Unknown", "OpenGL"),
        ("llvmpipe", "CPU", "Vulkan"),
        ("Iris", "IntegratedGPU", "Vulkan"),
        ("Radeon", "DiscreteGPU", "D3D12"),
        ("Radeon", "DiscreteGPU", "Vulkan"),
        ("llvmpipe", "CPU", "OpenGL"),
    ) == ["Radeon (Vulkan)", "Iris (Vulkan)", "llvmpipe (Vulkan)"]


def test_two_gpus_of_one_model_are_two_devices(devices_among):
    assert len(devices_among(*[("Radeon", "DiscreteGPU", "Vulkan")] * 2)) == 2


def test_a_gpu_that_only_opengl_reaches_comes_before_software(devices_among):
    listed = devices_among(("llvmpipe", "CPU", "Vulkan"), ("Mali", "Unknown", "OpenGL"))
    assert listed == ["Mali (OpenGL)", "llvmpipe (Vulkan)"]


def test_no_adapter_is_explained(devices_among):
    with pytest.raises(RuntimeError, match="mesa-vulkan-drivers"):
        devices_among()


def test_a_machine_with_no_display_gets_no_noise_and_keeps_its_environment(device):
    result = run_python(f"""
        import os
        import storage_core as sc

        os.environ.pop("XDG_RUNTIME_DIR", None)
        assert sc.full(3, 7, "uint8", "{device}").tolist() == [7, 7, 7]
        assert "XDG_RUNTIME_DIR" not in os.environ
    """)
    assert "XDG_RUNTIME_DIR" not in result.stderr


def test_the_users_runtime_folder_is_left_alone(monkeypatch, tmp_path):
    seen = []
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setattr(
        wgpu.gpu,
        "enumerate_adapters_sync",
        lambda: seen.append(os.environ["XDG_RUNTIME_DIR"]) or [],
    )
    plugin.WgpuBackend()
    assert seen == [os.environ["XDG_RUNTIME_DIR"]] == [str(tmp_path)]

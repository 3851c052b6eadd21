"""The core with no plugin installed, and what importing it costs."""

import textwrap

from tests.support.processes import run_python

WITHOUT_PLUGINS = """
import warnings
import importlib_metadata
importlib_metadata.distributions = lambda: []
warnings.simplefilter("error")
import numpy as np
import storage_core as sc
"""


def run_alone(program):
    return run_python(WITHOUT_PLUGINS + textwrap.dedent(program)).stdout


def test_the_core_works_with_only_cpu_and_meta():
    run_alone("""
        assert sc.devices() == [sc.Device("cpu")]
        assert {kind: status.distribution for kind, status in sc.backends().items()} == {
            "cpu": "storage-core", "meta": "storage-core"
        }
        data = np.arange(12, dtype="float32")
        storage = sc.asstorage(data).clone()
        storage[1:].copy_from(storage[:-1])
        storage[:2].fill(-1)
        assert storage.to(dtype="bfloat16").tolist() == [-1, -1, *range(1, 11)]
        assert sc.astensor(data.reshape(3, 4)).T.tobytes() == data.reshape(3, 4).T.tobytes()
        assert sc.full(3, 1 + 2j, "complex128").tolist() == [1 + 2j] * 3
        assert sc.asstorage(b"ab").clone().tolist() == [97, 98]
        assert storage.to("meta").nbytes == 48
        assert all(sc.empty(n).numpy().ctypes.data % 64 == 0 for n in range(1, 9000, 301))
        del storage
        assert sc.memory_stats("cpu").allocated_bytes == 0
    """)


def test_the_plain_backend_reaches_beyond_four_gibibytes_and_refuses_the_absurd():
    run_alone("""
        import pytest
        storage = sc.empty(2**32 + 16, "uint8")
        storage[:16].fill(9)
        storage[-4:].copy_from([1, 2, 3, 4])
        assert storage[-4:].clone().tolist() == [1, 2, 3, 4]
        assert storage[:16].tolist() == [9] * 16
        for count in (2**55, 2**63 - 1, 2**64):
            with pytest.raises(sc.OutOfMemoryError):
                sc.empty(count, "uint8")
    """)


def test_a_missing_plugin_is_named_by_its_extra():
    messages = run_alone("""
        for device in ("cuda", "xpu:1", "wgpu", "cdua"):
            try:
                sc.empty(1, device=device)
            except sc.DeviceUnavailableError as error:
                print(error)
    """).splitlines()
    hints = ["storage-core[cuda]", "storage-core[opencl]", "storage-core[wgpu]", "mean 'cuda'"]
    assert all(hint in message for hint, message in zip(hints, messages, strict=True))


def test_nothing_heavy_is_imported_until_it_is_used():
    run_python("""
        import sys
        import storage_core as sc

        def loaded():
            heavy = {"ml_dtypes", "torch", "cupy", "pyopencl", "wgpu", "dask", "pytest", "tqdm"}
            heavy |= {f"storage_core.{part}" for part in ("_io", "_ipc", "_cli", "testing")}
            return {n for n in sys.modules if n in heavy or n.startswith("storage_core_")
                    if not n.startswith("storage_core_cpu.")}

        sc.Device("opencl:0")
        sc.synchronize()
        sc.empty_cache()
        assert loaded() == set(), loaded()
        sc.asstorage([1.0]).to(dtype="float16").to("meta")
        assert loaded() <= {"storage_core_cpu"}, loaded()
        assert sc.full(1, 2, "bfloat16").tolist() == [2]
        assert loaded() - {"storage_core_cpu"} == {"ml_dtypes"}, loaded()
    """)

"""A plugin named cpu takes the place of the built-in backend, unless it is broken."""

import json

import pytest

from tests.support.plugins import write_distribution
from tests.support.processes import run_python

PLAIN = "from storage_core._device.plain import *\nclass Backend(PlainBackend):\n    "
BROKEN = {
    "import": "raise ImportError('undefined symbol')",
    "version": PLAIN + "api_version = 99",
    "no host memory": PLAIN + "capability = None",
    "handle": PLAIN + "def allocate(self, index, nbytes): return object()",
    "allocate": PLAIN + "def allocate(self, index, nbytes): raise OSError('no huge pages')",
}


def use_cpu(folder, source):
    """Return which distribution served cpu, and the warnings, with only this plugin installed."""
    write_distribution(folder, "my-cpu", "[storage_core.backends]\ncpu = my_cpu:Backend\n")
    write_distribution(folder, "unused", "[storage_core.backends]\nunused = unused:Backend\n")
    (folder / "my_cpu.py").write_text(source)
    (folder / "unused.py").write_text("import os; os._exit(3)")
    program = f"""
        import json, warnings
        import importlib_metadata
        import storage_core as sc
        from storage_core._device.registry import open_device

        found = list(importlib_metadata.distributions(path=[{str(folder)!r}]))
        importlib_metadata.distributions = lambda: found
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for device in ("cpu", "CPU:0", sc.Device("cpu")):
                assert sc.full(2, 3, device=device).clone().tolist() == [3, 3]
        provider = open_device(sc.Device("cpu")).plugin.distribution()
        print(json.dumps([provider, [str(warning.message) for warning in caught]]))
    """
    return json.loads(run_python(program, path=[folder]).stdout)


def test_a_cpu_plugin_is_used_and_no_other_is_imported(tmp_path):
    assert use_cpu(tmp_path, PLAIN + "pass") == ["my-cpu", []]


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_cpu_plugin_warns_once_and_gives_way(tmp_path, fault):
    provider, warnings = use_cpu(tmp_path, BROKEN[fault])
    assert provider == "storage-core"
    assert len(warnings) == 1
    assert "my-cpu" in warnings[0]

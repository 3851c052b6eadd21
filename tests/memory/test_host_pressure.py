"""The cache gives way when the host is full, and emptying it needs no memory of its own."""

import gc
import sys
import tracemalloc

import pytest

import storage_core as sc
from tests.support.processes import run_python

CALLS = [
    "source.to_numpy()",
    "source.tobytes()",
    "sc.Tensor(source, (4096, 4096)).T.tobytes()",
    "resident.to_numpy()",
    "resident.tobytes()",
    "source.pin(resident.device)",
    "sc.to_shared(source)",
]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
@pytest.mark.parametrize("call", CALLS)
def test_a_host_copy_empties_the_cache_when_only_that_makes_room(tmp_path, call):
    if "tobytes" in call and "free-threading" in sys.version:
        pytest.skip("its allocator has reserved the address space for a bytes object already")
    program = f"""
        import pathlib, resource
        import numpy as np, psutil
        import storage_core as sc
        from tests.support.plugins import write_distribution

        entry_points = "[storage_core.backends]\\nfake = tests.testing.right:QueuedBackend\\n"
        write_distribution(pathlib.Path({str(tmp_path)!r}), "fake", entry_points)
        source = sc.full(2**24, 3, "uint32")
        resident = source.to("fake:0")
        sc.to_shared  # Imported while there is room.

        sc.empty(2**28, "uint8")
        assert sc.memory_stats("cpu").cached_bytes >= 2**28
        limit = psutil.Process().memory_info().vms + 2**24
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))

        result = {call}
        values = np.frombuffer(result, "uint32") if type(result) is bytes else np.asarray(result)
        assert (values.size, values.min(), values.max()) == (2**24, 3, 3)
        assert sc.memory_stats("cpu").cached_bytes < 2**28
    """
    run_python(program, path=[tmp_path], env={"STORAGE_CORE_NUM_THREADS": "1"})


def test_memory_only_falls_while_many_cached_blocks_are_freed():
    count = 20_000
    gc.collect()
    sc.empty_cache("cpu")
    tracemalloc.start()
    try:
        storages = [sc.empty(128) for _ in range(count)]
        del storages
        assert sc.memory_stats("cpu").cached_bytes == count * 512
        before = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        sc.empty_cache("cpu")
        after, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert after < before
    # Even one list of all the blocks would take 8 bytes for each.
    assert (peak - before) / count < 4

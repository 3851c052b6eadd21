"""Pickles name modules, so the release's must still load wherever the code now lives."""

import json
import pickle

import pytest

import storage_core as sc
from tests.compatibility import originals, unpickling
from tests.support.processes import run_python


def test_the_first_releases_pickles_load():
    assert unpickling.records()
    unpickling.load_and_check(unpickling.records())


@pytest.mark.parametrize("release", ["5a55cf7", "0241508"])
def test_a_finished_trace_and_the_records_beside_it_open(release, tmp_path):
    # The release traced one copy of 1 MiB to a second device.
    stored = pickle.loads((unpickling.SAMPLES / f"records_{release}.pickle").read_bytes())
    assert stored["stats"] == sc.MemoryStats(*range(1, 10))
    assert stored["status"] == sc.BackendStatus(False, "no driver", "storage-core-npu")
    assert stored["view"] == sc.NativeView(4096, 8, 24, 7)
    assert type(stored["error"]) is sc.OutOfMemoryError
    if release == "0241508":
        assert (type(stored["info"]), stored["info"].shape) == (sc.TensorInfo, (2, 3))
    assert stored["trace"].report()
    stored["trace"].save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"X", "C"} <= {event["ph"] for event in events if str(2**20) in json.dumps(event)}


def test_they_load_in_a_new_interpreter_that_has_imported_nothing():
    run_python("""
        import sys
        from tests.compatibility import unpickling

        assert not {"storage_core", "numpy"} & set(sys.modules)
        unpickling.load_and_check(unpickling.records())
    """)


def test_each_module_that_they_name_can_be_the_first_import():
    run_python(r"""
        import collections, multiprocessing, re, sys
        import ml_dtypes  # Slow, and the same for every child.
        from tests.compatibility import unpickling

        by_module = collections.defaultdict(list)
        for record in unpickling.records():
            # Protocol 2 spells each module on a line.
            if named := re.search(rb"c(storage_core[\w.]*)\n", record[1]):
                by_module[named[1]].append(record)
        assert len(by_module) > 5 and "storage_core" not in sys.modules
        for module, records in by_module.items():
            context = multiprocessing.get_context("fork")
            child = context.Process(target=unpickling.load_and_check, args=(records,))
            child.start()
            child.join()
            assert child.exitcode == 0, module
    """)


def test_what_the_release_could_pickle_still_pickles():
    for label, value in originals.instances().items():
        assert unpickling.facts(pickle.loads(pickle.dumps(value))) == unpickling.facts(value), label

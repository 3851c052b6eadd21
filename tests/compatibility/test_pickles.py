"""Pickles name modules, so the release's must still load wherever the code now lives."""

import pickle

import pytest

from tests.compatibility import originals, unpickling
from tests.support.processes import run_python


@pytest.mark.parametrize("group", ["name", "method", "instance"])
def test_the_releases_pickles_load(group):
    chosen = [record for record in unpickling.records() if record[0] == group]
    assert chosen
    unpickling.load_and_check(chosen)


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
            if named := re.search(rb"c(storage_core[\w.]*)\n", record[2]):
                by_module[named[1]].append(record)
        assert len(by_module) > 15 and "storage_core" not in sys.modules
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
    again = [
        (group, label, pickle.dumps(pickle.loads(data)))
        for group, label, data in unpickling.records()
    ]
    unpickling.load_and_check(again)

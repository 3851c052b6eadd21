"""The scenarios pass, and on the simulator one of them fails without any single wait.

The waits are found in the source, so a new one fails here until a scenario needs it.
"""

import pytest

import storage_core as sc
from storage_core._base.build import IS_COMPILED
from tests.backends.cuda import foreign
from tests.backends.cuda.mutants import mutants_of
from tests.backends.cuda.scenarios import SCENARIOS
from tests.support.cuda_simulator import Violation

MODULES = [
    "storage_core._api.streams",
    "storage_core._device.streams",
    "storage_core._interop.addresses",
    "storage_core._interop.arrays",
    "storage_core._placement.access",
    "storage_core._memory.exported",
    "storage_core._memory.ordering",
    "storage_core._memory.pool",
    "storage_core._copy.staging",
    "storage_core._copy.routes",
    "storage_core._copy.transfers",
    "storage_core._copy.backings",
    "storage_core_gpu.runtime.streams",
]
MUTANTS = [] if IS_COMPILED else [mutant for module in MODULES for mutant in mutants_of(module)]


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(scenario):
    scenario()


@pytest.mark.pure_python
def test_waits_are_found_in_every_module():
    assert {mutant.module for mutant in MUTANTS} == set(MODULES)


# Without its wait, a foreign buffer may be freed too early, which raises in its finalizer.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.pure_python
@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize("mutant", MUTANTS, ids=str)
def test_removing_a_wait_fails_a_scenario(mutant):
    for scenario in SCENARIOS:
        with mutant.applied():
            failed = fails(scenario)
        start_afresh()
        if failed:
            scenario()  # The missing wait is to blame, and nothing that an earlier test left.
            return
    pytest.fail(f"no scenario needs {mutant}")


def fails(scenario):
    try:
        scenario()
    except (AssertionError, pytest.fail.Exception):
        return True
    except sc.BackendError as error:
        if not isinstance(error.__cause__, Violation):
            raise
    return bool(Violation.seen)


def start_afresh():
    foreign.runtime().deviceSynchronize()
    sc.synchronize("cuda")
    sc.empty_cache("cuda")
    Violation.seen.clear()

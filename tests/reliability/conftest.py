"""These tests collect often, and compare the statistics before and after."""

import gc

import pytest

from tests.support.cuda_simulator import Violation


@pytest.fixture(autouse=True)
def _isolated():
    """Freeze the objects of other tests, so they neither slow a collection nor die in one."""
    gc.freeze()
    Violation.seen.clear()
    yield
    gc.unfreeze()
    assert not Violation.seen

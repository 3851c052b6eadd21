"""A strict stand-in for `cupy.cuda`, with two devices and no GPU.

It runs work as late as CUDA's rules allow, so a missing wait gives wrong values every time, and it
raises `Violation` for whatever CUDA leaves undefined. It says nothing about speed.
`Simulator(hip=True)` is CuPy's ROCm build, which lacks contexts and the stream-ordered pool.

    simulator = install()
    with simulator.hold(stream.native): ...      # work queued in here cannot start
    simulator.delay(stream.native)               # later work ends only when the host waits for it
    with simulator.failing(3) as failure: ...    # the third call fails; see failure.happened
    simulator.live_allocations()                 # device and pinned blocks not yet freed
    simulator.runtime.contexts                   # the devices on which a context has been made
"""

import importlib.util
import os

import pytest

from tests.support.cuda_simulator.errors import Violation
from tests.support.cuda_simulator.simulator import Simulator, shared

__all__ = [
    "ON_GPU",
    "Simulator",
    "Violation",
    "install",
    "install_unless_on_gpu",
    "need_simulator",
    "shared",
]

ON_GPU = os.environ.get("STORAGE_CORE_TEST_GPU") == "1"


def install():
    """Put the shared simulators in CuPy's place, before "cuda" or "rocm" is first used."""
    from storage_core_gpu.runtime import cupy_api

    cupy_api.load = lambda hip=False, extras=None: shared(hip)
    cupy_api.host_address = shared().memory.lend
    return shared()


def need_simulator(hip=False):
    """Return the shared simulator, or skip the test on a GPU."""
    if ON_GPU:
        pytest.skip("needs the simulator's controls")
    return shared(hip)


def install_unless_on_gpu():
    if not ON_GPU and importlib.util.find_spec("storage_core_gpu"):
        install()

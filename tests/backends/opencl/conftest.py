"""Two real OpenCL devices, and a way to hold their work back."""

import faulthandler
import os

import pytest

from tests.support.parts import need_device, need_module


@pytest.fixture
def device():
    return need_device("opencl:0")


@pytest.fixture
def peer():
    return need_device("opencl:1")


@pytest.fixture
def backend(device, peer):
    """Give a backend of the test's own, to be called as the core would call it."""
    return need_module("storage_core_opencl").OpenCLBackend()


@pytest.fixture
def hold(capfd):
    """Give a function that shuts a gate on a stream. Every gate opens when the test ends."""
    from tests.backends.opencl.gates import PATIENCE, Gate

    gates = []

    def hold(stream):
        gates.append(Gate(stream.native))
        return gates[-1]

    # A NannyEvent that is dropped too early waits with the GIL held, so no timer can open its
    # gate. Only faulthandler's thread can still act, and it ends the run with a traceback.
    with capfd.disabled():
        terminal = os.dup(2)
    faulthandler.dump_traceback_later(4 * PATIENCE, exit=True, file=terminal)
    yield hold
    for gate in gates:
        gate.open()
    faulthandler.cancel_dump_traceback_later()
    os.close(terminal)

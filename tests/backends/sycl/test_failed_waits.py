"""A wait that throws inside SYCL, with a stand-in for dpctl. This needs no SYCL."""

from tests.support.parts import need_module
from tests.support.processes import run_python

need_module("storage_core_sycl")

# As in dpctl's C library, a queue's wait has no handler, and an event's wait hides the exception.
DPCTL = """
import enum, os

event_status_type = enum.Enum("event_status_type", "unknown_status running complete")
is_broken = False

class SyclEvent:
    execution_status = event_status_type.running

    def wait(self):
        if not is_broken:
            self.execution_status = event_status_type.complete

class SyclQueue:
    sycl_context = None

    def __init__(self, *arguments, property=None):
        self.submit_barrier = SyclEvent

    def wait(self):
        if is_broken:
            os._exit(134)

get_device_cached_queue = SyclQueue
"""
PROGRAM = """
    import dpctl, pytest
    from storage_core_sycl.streams import Streams

    streams = Streams(None, None)
    for waiter in (streams, streams.default(), streams.default().record()):
        dpctl.is_broken = True
        with pytest.raises(RuntimeError, match="wait failed"):
            waiter.synchronize()
        dpctl.is_broken = False
        waiter.synchronize()
"""


def test_a_wait_that_throws_raises_and_the_process_lives(tmp_path):
    (tmp_path / "dpctl.py").write_text(DPCTL)
    run_python(PROGRAM, path=[tmp_path])

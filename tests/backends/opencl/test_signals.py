"""A signal handler may use a device, wherever in the plugin it interrupts the main thread."""

import signal

import pytest

from tests.support.parts import need_kernels
from tests.support.processes import run_python

# A trace function sends the signal at each line once, so the test does not depend on luck.
PROGRAM = """
    import faulthandler, signal, sys
    import numpy as np
    import storage_core as sc

    faulthandler.dump_traceback_later(60, exit=True)
    values = np.arange(12, dtype="float32").reshape(3, 4)
    mine, theirs = (sc.astensor(values, device="opencl:0") for _ in range(2))
    sc.runtime("opencl:1")
    seen, reads = set(), []

    def read(*_):
        with sc.stream("opencl:0"):
            reads.append(theirs.tobytes() == values.tobytes())
            reads.append(theirs.T.to(dtype="float16").tobytes() == values.T.astype("f2").tobytes())

    def interrupt(frame, event, argument):
        file = frame.f_code.co_filename
        if "storage_core_opencl" not in file:
            return None
        if (file, frame.f_lineno) not in seen:
            seen.add((file, frame.f_lineno))
            signal.raise_signal(signal.SIGUSR1)
        return interrupt

    def read_across_devices(*_):
        reads.append(theirs.to("opencl:1").tobytes() == values.tobytes())

    signal.signal(signal.SIGUSR1, {handler})
    sys.settrace(interrupt)
    sc.stream("opencl:0")
    sc.synchronize("opencl:0")
    result = mine.T.contiguous().T.to(dtype="float16").to("opencl:1").cpu()
    sys.settrace(None)
    assert result.tobytes() == values.astype("f2").tobytes()
    assert len(reads) > 10 and all(reads)
"""


@pytest.mark.parametrize("handler", ["read", "read_across_devices"])
def test_a_signal_handler_reads_a_storage_during_any_call(device, peer, handler):
    need_kernels(device)
    run_python(PROGRAM.format(handler=handler))


CTRL_C = """
    import faulthandler, random, signal
    import numpy as np
    import storage_core as sc

    faulthandler.dump_traceback_later(60, exit=True)
    values, pauses = np.arange(4096, dtype="float32"), random.Random(0)
    x = sc.asstorage(values, device="opencl:0")
    x.to("opencl:1")

    def interrupt(number, frame):
        # Only below the plugin, so that a hang is its own.
        while frame is not None and "storage_core_opencl" not in frame.f_code.co_filename:
            frame = frame.f_back
        if frame is not None:
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, pauses.uniform(1e-5, 3e-4))

    signal.signal(signal.SIGALRM, interrupt)
    for _ in range(500):
        try:
            signal.setitimer(signal.ITIMER_REAL, pauses.uniform(1e-5, 3e-4))
            for _ in range(20):
                x.clone().to("opencl:1")
        except KeyboardInterrupt:
            pass
        finally:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            signal.setitimer(signal.ITIMER_REAL, 0)
        assert x.to("opencl:1").tobytes() == values.tobytes()
        x._view.allocation.block.handle.device.claims.clear()  # Or later copies would be staged.
        signal.signal(signal.SIGALRM, interrupt)
"""


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
def test_copies_between_devices_run_on_after_ctrl_c(device, peer):
    run_python(CTRL_C)

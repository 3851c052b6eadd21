"""Work on one GPU makes no context on another, and leaves the thread's own as it was."""

import pytest

import storage_core as sc
from tests.support.cuda_simulator import need_simulator
from tests.support.processes import run_python

PROGRAM = """
    import gc
    import numpy as np
    import storage_core as sc
    from tests.support import cuda_simulator

    simulator = cuda_simulator.install()
    values = np.arange(12, dtype="float32").reshape(3, 4)
    with sc.stream("cuda:1") as side:
        tensor = sc.astensor(values).storage.pin("cuda:1").to("cuda:1", non_blocking=True)
        halves = sc.Tensor(tensor, (3, 4)).T.to(dtype="float16")
    sc.stream("cuda:1", native=side.native).synchronize()

    class Foreign:
        __cuda_array_interface__ = halves.__cuda_array_interface__

    assert sc.astensor(Foreign()).to_numpy().tolist() == values.T.tolist()
    kept = side.native
    del tensor, halves, side
    sc.devices(), sc.synchronize(), sc.empty_cache()
    runtime = simulator.runtime
    del kept
    sc.stream("cuda:1")
    gc.collect()
    assert not runtime.streams
    print(runtime.contexts, runtime.getDevice(), simulator.driver.ctxGetCurrent())
"""


def test_work_on_the_second_gpu_makes_no_context_on_the_first():
    need_simulator()
    assert run_python(PROGRAM).stdout.split() == ["{1}", "0", "0"]


@pytest.mark.usefixtures("two_devices")
def test_the_threads_context_is_put_back(cuda):
    cuda.runtime.setDevice(0)
    context = cuda.driver.ctxGetCurrent()
    assert sc.full(2, 1.5, device="cuda:1").tolist() == [1.5, 1.5]
    assert cuda.driver.ctxGetCurrent() == context

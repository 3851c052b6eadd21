"""Keeps a queue busy for long enough that a missing wait shows."""

import storage_core as sc

COUNT = 2**23


def pending(value):
    """Return int32 zeros on sycl:0, with slow work queued that ends by filling them."""
    target, zeros = (sc.zeros(COUNT, "int32", "sycl:0") for _ in range(2))
    sc.synchronize("sycl:0")
    for _ in range(40):
        target.copy_from(zeros)
    target.fill(value)
    return target


def is_idle(queue):
    return queue.submit_barrier().execution_status.name == "complete"

"""What we add to the cost of PyOpenCL's own transfers, and our pool against its pool."""

import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.tools

import storage_core as sc
from benchmarks.harness import MIB
from benchmarks.operands import OPENCL, opencl_queue, target_for, upload, weights


def run(report):
    queue = opencl_queue()
    report.section(f"OpenCL on {queue.device.name}")
    transfers(report, queue)
    allocation(report, queue)


def transfers(report, queue):
    source = weights(256 * MIB)
    target = target_for(source)
    resident = upload(source.storage)
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, source.array.nbytes)
    report.compare(
        "upload 256 MiB",
        lambda: upload(source.storage),
        {"enqueue_copy": lambda: cl.enqueue_copy(queue, buffer, source.array).wait()},
        target=0.9,
        cold=sc.empty_cache,
    )
    report.compare(
        "download 256 MiB",
        resident.cpu,
        {"enqueue_copy": lambda: cl.enqueue_copy(queue, target.array, buffer).wait()},
        target=0.9,
        cold=sc.empty_cache,
    )


def allocation(report, queue):
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    report.compare(
        "allocate and free 4 KiB on OpenCL",
        lambda: sc.empty(1024, "float32", OPENCL),
        {"PyOpenCL's pool": lambda: cl.array.empty(queue, 1024, np.float32, allocator=pool)},
        target=5,
        cold=sc.empty_cache,
    )

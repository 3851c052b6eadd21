"""Runs every kernel on blocks of exactly the right size, where any stray access is out of bounds.

It calls the backend itself, because the core's pool rounds blocks up.
"""

import itertools

import numpy as np
from storage_core_gpu import plans

from tests.backends.gpu.rig import opencl_rig

rig = opencl_rig()
assert rig.backend.devices()[0].name == "Oclgrind Simulator"


def run_every_kernel():
    pairs = [*itertools.permutations(["float32", "float16", "bfloat16"], 2)]
    pairs += [("float64", "float8_e4m3fn"), ("int8", "float64")]
    for (source, target), count in itertools.product(pairs, [1, 257]):
        rig.check_convert(np.geomspace(1e-9, 100, count).astype(source), target, skips=(3, 3))
    plans.OWN_KERNEL_FROM = 1
    rig.check_convert(np.arange(75, dtype="int8"), "float64", skips=(3, 3))
    for size in (1, 2, 4, 8, 16):
        rig.check_fill(3 * size, 37, bytes(range(size)))
        rig.check_strided(size, (385,), (1,), (-1,), skips=(3, 3))
        rig.check_strided(size, (6, 7, 5), (35, 5, 1), (-2, 11, 77), skips=(3, 3))
        rig.check_strided(size, (2, 385), (386, 1), (0, 1), skips=(3, 3))
        rig.check_strided(size, (17, 35), (35, 1), (1, 17))
        rig.check_batch([7 * size, 0], [size, 4 * size], 5 * size)
    for size in (1, 2):
        rig.check_strided(size, (20, 36), (36, 1), (1, 20))


def overrun_by_one_element():
    target, source = rig.empty(5 * 2), rig.upload(np.ones(5, np.float32))
    rig.kernels.convert(target, 0, "float16", source, 0, "float32", 6, rig.stream)
    rig.stream.synchronize()

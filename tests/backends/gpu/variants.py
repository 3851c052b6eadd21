"""Lists the kernels that the plans can ask for, for the tests that only compile them."""

import itertools

from storage_core_gpu import plans

SIZES = (1, 2, 4, 8, 16)


def conversion(source, target, count=2**20):
    return plans.convert(0, target, 0, source, count, 256)[0].variant


def strided(itemsize, shape, strides, source_strides):
    return plans.copy_strided(0, strides, 0, source_strides, itemsize, shape, 256)[0].variant


def copies():
    many = tuple(2**axis for axis in range(10))
    return {
        "fill": plans.fill(0, 64, b"ab", 256)[0].variant,
        "many axes": strided(16, (2,) * 10, many, many[::-1]),
        **{f"strided {size}": strided(size, (64,), (1,), (2,)) for size in SIZES},
        **{f"transpose {size}": strided(size, (64, 64), (64, 1), (1, 64)) for size in SIZES},
        **{f"odd transpose {size}": strided(size, (65, 65), (65, 1), (1, 65)) for size in (1, 2)},
        **{f"batch {size}": next(plans.copy_batch(size, 9, 64, 256)).variant for size in SIZES},
    }


def conversions(pairs=None):
    pairs = pairs or itertools.permutations(plans.DTYPES, 2)
    return {
        "any pair": conversion("int8", "bool", count=1),
        **{f"{source} to {target}": conversion(source, target) for source, target in pairs},
    }

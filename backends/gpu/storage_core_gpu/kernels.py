"""The capabilities that kernels provide, for any runtime that can compile and launch them."""

import math
import struct
from collections.abc import Sequence
from types import NotImplementedType
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from storage_core.backend import BatchCopy, Convert, Fill, StridedCopy
from storage_core_gpu import plans
from storage_core_gpu.plans import DTYPES, WIDEST, Launch
from storage_core_gpu.variants import Variant

Outcome = NotImplementedType | None
DECLINED: Outcome = NotImplemented

_pack_offsets = struct.Struct("qq").pack


# What a `Kernels` object implements.
CAPABILITIES = (Fill, Convert, StridedCopy, BatchCopy)


class Launcher(Protocol):
    """Compiles and launches on one device."""

    group_size: int

    def launch(
        self,
        variant: Variant,
        groups: int,
        buffers: Sequence[Any],
        table: NDArray[np.int64] | None,
        plan: bytes,
        stream: Any,
    ) -> bool:
        """Queue a kernel, whose arguments are the buffers, a copy of any table, and the plan.

        It writes the first buffer. Return False if no kernel can do so now.
        """


class Kernels:
    """The `CAPABILITIES` of one device.

    A handle has the `address` of its first byte, or any number that equals it modulo 16.
    """

    dtypes = frozenset(DTYPES)

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._group_size = launcher.group_size

    def fill(self, target: Any, offset: int, nbytes: int, pattern: bytes, stream: Any) -> Outcome:
        skew = (target.address + offset) % WIDEST
        launches = plans.fill(skew, nbytes, pattern, self._group_size)
        return self._run(launches, (target,), offset, 0, stream)

    def convert(
        self,
        target: Any,
        offset: int,
        dtype: str,
        source: Any,
        source_offset: int,
        source_dtype: str,
        count: int,
        stream: Any,
    ) -> Outcome:
        if dtype not in DTYPES or source_dtype not in DTYPES:
            return DECLINED
        skew = (target.address + offset) % WIDEST
        source_skew = (source.address + source_offset) % WIDEST
        if skew % DTYPES[dtype] or source_skew % DTYPES[source_dtype]:
            return DECLINED
        launches = plans.convert(skew, dtype, source_skew, source_dtype, count, self._group_size)
        return self._run(launches, (target, source), offset, source_offset, stream)

    def copy_strided(
        self,
        target: Any,
        offset: int,
        strides: tuple[int, ...],
        source: Any,
        source_offset: int,
        source_strides: tuple[int, ...],
        itemsize: int,
        shape: tuple[int, ...],
        stream: Any,
    ) -> Outcome:
        skew = (target.address + offset) % WIDEST
        source_skew = (source.address + source_offset) % WIDEST
        launches = plans.copy_strided(
            skew, strides, source_skew, source_strides, itemsize, shape, self._group_size
        )
        return self._run(launches, (target, source), offset, source_offset, stream)

    def copy_batch(
        self,
        target: Any,
        offsets: NDArray[np.int64],
        source: Any,
        source_offsets: NDArray[np.int64],
        nbytes: int,
        stream: Any,
    ) -> Outcome:
        table = np.empty((len(offsets), 2), np.int64)
        table[:, 0], table[:, 1] = offsets, source_offsets
        low_bits = np.bitwise_or.reduce(
            (offsets + target.address % WIDEST) | (source_offsets + source.address % WIDEST)
        )
        width = math.gcd(WIDEST, nbytes, int(low_bits))
        launches = tuple(plans.copy_batch(width, len(table), nbytes, self._group_size))
        return self._run(launches, (target, source), 0, 0, stream, table)

    def _run(
        self,
        launches: Sequence[Launch],
        buffers: Sequence[Any],
        offset: int,
        source_offset: int,
        stream: Any,
        table: NDArray[np.int64] | None = None,
    ) -> Outcome:
        for variant, groups, further, source_further, fields in launches:
            plan = _pack_offsets(offset + further, source_offset + source_further) + fields
            # What makes a launcher decline holds for the whole call, so nothing has been written.
            if not self._launcher.launch(variant, groups, buffers, table, plan, stream):
                return DECLINED
        return None

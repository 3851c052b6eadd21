"""The capabilities that replace a fallback of the core: `Fill`, `Convert` and `Gather`."""

from __future__ import annotations

import numpy as np
import pytest

from storage_core._base.dtypes import NAMES
from storage_core.backend import Compiler, Convert, Fill, Gather
from storage_core.testing.probe import DeviceTests, Probe
from storage_core.testing.protocol.required import require_only_range
from storage_core.testing.rules import require, require_astype, require_bits
from storage_core.testing.samples import MIB, Array, conversion_case, conversion_targets, noise

ITEM_SIZES = (1, 2, 4, 8, 16)

# Shape, strides and first element, within a source of 6000 elements.
LAYOUTS = {
    "stepped": ((37,), (3,), 5),
    "reversed": ((301,), (-1,), 400),
    "repeated": ((19,), (0,), 7),
    "rows": ((5, 33), (70, 1), 3),
    "transposed": ((67, 83), (1, 67), 1),
    "broadcast rows": ((4, 9), (0, 1), 2),
    "broadcast columns": ((9, 4), (1, 0), 2),
    "mirrored": ((7, 11), (-2, -50), 999),
    "permuted": ((2, 35, 3), (105, 1, 35), 0),
    "many axes": ((2,) * 10, tuple(2**axis for axis in range(10)), 9),
}


def declined(result: object, after: Array, before: Array, call: str) -> bool:
    """Say whether a fast path declined, and check that it then changed nothing."""
    __tracebackhide__ = True
    valid = result is None or result is NotImplemented
    require(valid, f"{call} returns None or NotImplemented", f"it returned {result!r}")
    if result is NotImplemented:
        require_bits(after, before, f"{call} changes nothing when it declines")
    return result is NotImplemented


def require_done_or_declined(
    result: object, after: Array, before: Array, offset: int, data: Array, call: str
) -> None:
    __tracebackhide__ = True
    if not declined(result, after, before, call):
        require_only_range(after, before, offset, data, call)


class FastPathTests(DeviceTests):
    def test_a_compiler_gives_one_steady_answer(self, probe: Probe) -> None:
        compiler = probe.need(Compiler)
        first, second = compiler.problem(), compiler.problem()
        valid = first is None or (isinstance(first, str) and len(first.splitlines()) == 1)
        require(valid, "Compiler.problem returns None or one line", f"it returned {first!r}")
        require(first == second, "Compiler.problem never changes", f"{first!r}, then {second!r}")

    def test_fill_changes_exactly_its_range(self, probe: Probe) -> None:
        filler = probe.need(Fill)
        for size in ITEM_SIZES:
            spans = [(0, 1), (1, 1), (3, 2), (5, 61), (16, 64), (1, probe.affordable(MIB) // size)]
            for first, count in spans:
                before = noise((first + count) * size + 67)
                for pattern in (noise(size, seed=size), np.zeros(size, "uint8")):
                    block, offset = probe.filled(before), first * size
                    result = filler.fill(
                        block, offset, count * size, pattern.tobytes(), probe.stream
                    )
                    after, wanted = probe.read(block, 0, before.nbytes), np.tile(pattern, count)
                    require_done_or_declined(result, after, before, offset, wanted, "fill")
                    probe.free(block)

    @pytest.mark.parametrize("source_dtype", NAMES)
    def test_convert_matches_astype(self, probe: Probe, source_dtype: str) -> None:
        converter = probe.need(Convert)
        for dtype in conversion_targets(source_dtype):
            values, expected = conversion_case(source_dtype, dtype)
            source = probe.filled(np.concatenate([values[-3:], values]))
            start, offset = 3 * values.itemsize, expected.itemsize
            # Leaving out one value gives the vector loop of a kernel another remainder.
            for count in (len(values), len(values) - 1, 1):
                stop = offset + count * expected.itemsize
                before = noise(stop + 67)
                target = probe.filled(before)
                result = converter.convert(
                    target, offset, dtype, source, start, source_dtype, count, probe.stream
                )
                after = probe.read(target, 0, before.nbytes)
                probe.free(target)
                if declined(result, after, before, "convert"):
                    break
                require_astype(after[offset:stop].view(dtype), expected[:count], source_dtype)
                require_only_range(after, before, offset, after[offset:stop], "convert")
            probe.free(source)

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_gather_packs_in_c_order(self, probe: Probe, layout: str) -> None:
        gatherer = probe.need(Gather)
        shape, strides, first = LAYOUTS[layout]
        positions = first + np.tensordot(strides, np.indices(shape), 1).ravel()
        for size in ITEM_SIZES:
            data = noise(6000 * size)
            wanted = data.reshape(-1, size)[positions].ravel()
            before = noise(wanted.nbytes + 3 * size + 67, seed=1)
            source, target = probe.filled(data), probe.filled(before)
            result = gatherer.gather(
                target, 3 * size, source, first * size, size, shape, strides, probe.stream
            )
            after = probe.read(target, 0, before.nbytes)
            require_done_or_declined(result, after, before, 3 * size, wanted, "gather")

"""The capabilities that replace a fallback of the core: filling, converting and copying."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest

from storage_core._base.dtypes import NAMES, resolve
from storage_core.backend import BatchCopy, Compiler, Convert, Decode, Fill, PeerCopy, StridedCopy
from storage_core.testing.probe import DeviceTests, Probe
from storage_core.testing.protocol.required import SIZE, require_only_range
from storage_core.testing.rules import require, require_astype, require_bits
from storage_core.testing.samples import (
    MIB,
    Array,
    conversion_case,
    conversion_targets,
    noise,
    with_plain_nans,
)

FAST_PATHS = {
    "fill": Fill,
    "convert": Convert,
    "copy_strided": StridedCopy,
    "copy_batch": BatchCopy,
    "copy_peer": PeerCopy,
    "decode": Decode,
}
# How many of the calls below each fast path has taken and declined.
calls_taken: Counter[str] = Counter()
calls_declined: Counter[str] = Counter()

ITEM_SIZES = (1, 2, 4, 8, 16)
_DOUBLING = tuple(2**axis for axis in range(10))

# The shape, then the strides and first element of the target, then those of the source.
LAYOUTS = {
    "pack stepped": ((37,), (1,), 3, (3,), 5),
    "pack reversed": ((301,), (1,), 3, (-1,), 400),
    "pack repeated": ((19,), (1,), 3, (0,), 7),
    "pack rows": ((5, 33), (33, 1), 3, (70, 1), 3),
    "pack transposed": ((67, 83), (83, 1), 3, (1, 67), 1),
    "pack broadcast rows": ((4, 9), (9, 1), 3, (0, 1), 2),
    "pack broadcast columns": ((9, 4), (4, 1), 3, (1, 0), 2),
    "pack mirrored": ((7, 11), (11, 1), 3, (-2, -50), 999),
    "pack permuted": ((2, 35, 3), (105, 3, 1), 3, (105, 1, 35), 0),
    "pack many axes": ((2,) * 10, _DOUBLING[::-1], 3, _DOUBLING, 9),
    "stepped": ((37,), (3,), 5, (1,), 2),
    "reversed": ((301,), (-2,), 900, (3,), 1),
    "rows": ((5, 33), (70, 1), 3, (33, 1), 8),
    "aligned rows": ((8, 64), (512, 1), 128, (64, 1), 0),
    "transposed": ((37, 53), (1, 41), 1, (53, 1), 0),
    "one value": ((9, 7), (30, 2), 1, (0, 0), 11),
    "broadcast rows": ((4, 9), (20, 1), 2, (0, 1), 5),
    "three axes": ((3, 5, 6), (400, 40, 1), 7, (-90, 6, 1), 300),
    "interleaved": ((40, 3), (7, 1), 0, (7, 1), 3),
}


def declined(result: object, after: Array, before: Array, call: str) -> bool:
    """Say whether a fast path declined, and check that it then changed nothing."""
    valid = result is None or result is NotImplemented
    require(valid, f"{call} returns None or NotImplemented", f"it returned {result!r}")
    (calls_taken if result is None else calls_declined)[call] += 1
    if result is NotImplemented:
        require_bits(after, before, f"{call} changes nothing when it declines")
    return result is NotImplemented


def check_conversion(probe: Probe, converter: Convert, source_dtype: str, dtype: str) -> None:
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


def check_decoding(decode: Callable[..., object], expected: Array, *arguments: object) -> None:
    """`expected` is float32, and `arguments` are those after the target and its dtype."""
    for dtype in ("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "complex64"):
        with np.errstate(all="ignore"):
            wanted = expected.ravel().astype(resolve(dtype))
        before = noise(wanted.nbytes + 128)
        after = before.copy()
        target = after[64:-64]
        if not declined(decode(target.data, dtype, *arguments), after, before, "decode"):
            got, case = with_plain_nans(target.view(wanted.dtype)), f"{arguments[1]} to {dtype}"
            require_bits(got, with_plain_nans(wanted), "decoding rounds a float32 once", case)
            require_only_range(after, before, 64, target, "decode")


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
                    if not declined(result, after, before, "fill"):
                        require_only_range(after, before, offset, wanted, "fill")
                    probe.free(block)

    @pytest.mark.parametrize("source_dtype", NAMES)
    def test_convert_matches_astype(self, probe: Probe, source_dtype: str) -> None:
        converter = probe.need(Convert)
        for dtype in conversion_targets(source_dtype):
            if {source_dtype, dtype} <= probe.context.convertible:
                check_conversion(probe, converter, source_dtype, dtype)

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_a_strided_copy_changes_exactly_its_elements(self, probe: Probe, layout: str) -> None:
        copier = probe.need(StridedCopy)
        shape, strides, first, source_strides, source_first = LAYOUTS[layout]
        places = first + np.tensordot(strides, np.indices(shape), 1).ravel()
        positions = source_first + np.tensordot(source_strides, np.indices(shape), 1).ravel()
        for size in ITEM_SIZES:
            before = noise(6000 * size, seed=1)
            data = before if layout == "interleaved" else noise(6000 * size)
            wanted = before.copy()
            wanted.reshape(-1, size)[places] = data.reshape(-1, size)[positions]
            target = probe.filled(before)
            source = target if data is before else probe.filled(data)
            result = copier.copy_strided(
                *(target, first * size, strides, source, source_first * size, source_strides),
                *(size, shape, probe.stream),
            )
            after = probe.read(target, 0, before.nbytes)
            if not declined(result, after, before, "copy_strided"):
                require_bits(after, wanted, "copy_strided changes exactly its elements")

    @pytest.mark.parametrize("within_one_block", [False, True])
    def test_a_batch_changes_exactly_its_pieces(self, probe: Probe, within_one_block: bool) -> None:
        copier = probe.need(BatchCopy)
        for nbytes, step in ((1, 3), (6, 10), (16, 16), (61, 64), (256, 256), (1000, 1001)):
            slots = np.random.default_rng(nbytes).permutation(40).astype(np.int64) * step
            offsets, source_offsets = slots[:19].copy(), slots[19:38].copy()
            source_offsets[1] = source_offsets[0]  # A piece may be read twice.
            before = noise(40 * step + 67, seed=1)
            data, wanted = before if within_one_block else noise(before.nbytes), before.copy()
            for offset, source_offset in zip(offsets, source_offsets, strict=True):
                wanted[offset:][:nbytes] = data[source_offset:][:nbytes]
            target = probe.filled(before)
            source = target if within_one_block else probe.filled(data)
            result = copier.copy_batch(
                target, offsets, source, source_offsets, nbytes, probe.stream
            )
            offsets[:] = source_offsets[:] = 0  # They are valid only during the call.
            after = probe.read(target, 0, before.nbytes)
            if not declined(result, after, before, "copy_batch"):
                require_bits(after, wanted, "copy_batch changes exactly its pieces")

    def test_blocks_decode_as_ggml_defines_them(self, probe: Probe) -> None:
        decode = probe.need(Decode).decode_blocks
        for encoding, nbytes in (("Q8_0", 34), ("Q4_0", 18)):
            blocks = noise(37 * nbytes).reshape(37, nbytes)
            codes = blocks[:, 2:].view("int8")
            if encoding == "Q4_0":
                codes = np.hstack([codes & 15, codes >> 4 & 15]) - 8
            with np.errstate(all="ignore"):
                expected = blocks[:, :2].view("float16").astype("float32") * codes
            check_decoding(decode, expected, blocks.ravel().data, encoding)
        result = decode(noise(128).data, "float32", noise(34).data, "Q0_0")
        require(result is NotImplemented, "an unknown encoding is declined", f"it gave {result!r}")

    @pytest.mark.parametrize("encoding", ["float8_e4m3fn", "float8_e5m2fnuz", "float4_e2m1fn"])
    def test_each_code_is_multiplied_by_its_own_scale(self, probe: Probe, encoding: str) -> None:
        decode = probe.need(Decode).decode_scaled
        for shape, block, origin in (((7, 94), (3, 16), (2, 5)), ((33, 64), (1, 32), (0, 0))):
            codes = source = noise(shape[0] * shape[1])
            if encoding == "float4_e2m1fn":
                codes = codes & 15
                source = codes[::2] | codes[1::2] << 4
            rows, columns = (
                (o + np.arange(n)) // b for n, b, o in zip(shape, block, origin, strict=True)
            )
            grid = np.random.default_rng(0).normal(size=(rows[-1] + 1, columns[-1] + 1))
            scales = grid.astype("float32")
            values = codes.view(getattr(ml_dtypes, encoding)).astype("float32").reshape(shape)
            arguments = source.data, encoding, scales.ravel().view("uint8").data
            check_decoding(
                decode, values * scales[rows][:, columns], *arguments, shape, block, origin
            )

    def test_a_peer_copy_changes_exactly_its_range(self, probe: Probe) -> None:
        peer, before, data = probe.need(PeerCopy), noise(SIZE), noise(SIZE, seed=1)
        for name in probe.siblings():
            with closing(Probe(name)) as sibling:
                source = sibling.filled(data)
                for offset, start, nbytes in [(0, 0, SIZE), (1, 6, 333), (512, 4, 256), (7, 3, 1)]:
                    target = probe.filled(before)
                    result = peer.copy_peer(target, offset, source, start, nbytes, probe.stream)
                    after, wanted = probe.read(target, 0, SIZE), data[start : start + nbytes]
                    if not declined(result, after, before, "copy_peer"):
                        require_only_range(after, before, offset, wanted, "copy_peer")

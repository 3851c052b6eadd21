"""Describes the dtypes of up to 32 bits to convert.wgsl, and runs it in chunks."""

from __future__ import annotations

import struct
from typing import NamedTuple

from storage_core_wgpu import ranges
from storage_core_wgpu.gpu import Gpu, Range

# These and `Format` mirror convert.wgsl, which explains the members.
_JOB = struct.Struct("<19I")
_BOOL, _UNSIGNED, _SIGNED, _FLOAT = range(4)


class Format(NamedTuple):
    kind: int
    itemsize: int
    sign: int = 0
    mantissa_bits: int = 0
    bias: int = 0
    largest: int = 0
    overflow: int = 0
    nan: int = 0


FORMATS = {
    "bool": Format(_BOOL, 1),
    "uint8": Format(_UNSIGNED, 1),
    "uint16": Format(_UNSIGNED, 2),
    "uint32": Format(_UNSIGNED, 4),
    "int8": Format(_SIGNED, 1, 0x80),
    "int16": Format(_SIGNED, 2, 0x8000),
    "int32": Format(_SIGNED, 4, 0x8000_0000),
    "float32": Format(_FLOAT, 4, 0x8000_0000, 23, 127, 0x7F7F_FFFF, 0x7F80_0000, 0x7FC0_0000),
    "float16": Format(_FLOAT, 2, 0x8000, 10, 15, 0x7BFF, 0x7C00, 0x7E00),
    "bfloat16": Format(_FLOAT, 2, 0x8000, 7, 127, 0x7F7F, 0x7F80, 0x7FC0),
    "float8_e4m3fn": Format(_FLOAT, 1, 0x80, 3, 7, 0x7E, 0x7F, 0x7F),
    "float8_e5m2": Format(_FLOAT, 1, 0x80, 2, 15, 0x7B, 0x7C, 0x7E),
    "float8_e4m3fnuz": Format(_FLOAT, 1, 0x80, 3, 8, 0x7F, 0x80, 0x80),
    "float8_e5m2fnuz": Format(_FLOAT, 1, 0x80, 2, 16, 0x7F, 0x80, 0x80),
    "float8_e8m0fnu": Format(_FLOAT, 1, 0, 0, 127, 0xFE, 0xFF, 0xFF),
}


def convert(gpu: Gpu, target: Range, to: Format, source: Range, origin: Format) -> None:
    widest = max(to.itemsize, origin.itemsize)
    for first, count in ranges.chunks(target.nbytes // to.itemsize, widest):
        after = target.part(first * to.itemsize, count * to.itemsize)
        before = source.part(first * origin.itemsize, count * origin.itemsize)
        job = _JOB.pack(*origin, *to, after.start, after.start + after.nbytes, before.start)
        gpu.dispatch("convert.convert", after.words, job, after, before)

"""Turns a piece of work into launches: which kernel, how many groups, and its packed `Plan`.

A misaligned access kills a whole CUDA context, and adopted memory may start anywhere, so alignment
is judged from addresses, never from offsets. A `skew` is an address modulo `WIDEST`.
"""

import functools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from storage_core_gpu.geometry import Axis, Geometry, geometry_of
from storage_core_gpu.variants import Variant

WIDEST = 16
# Items in one launch. It keeps indices in 31 bits, and the grid within what HIP and OpenCL take.
MOST = 2**30

# Item sizes, in the order of the enum in convert.h.
DTYPES = {
    "bool": 1,
    "uint8": 1,
    "uint16": 2,
    "uint32": 4,
    "uint64": 8,
    "int8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "float8_e4m3fnuz": 1,
    "float8_e5m2fnuz": 1,
    "float8_e8m0fnu": 1,
}
# There are 306 pairs of dtypes, and a compiler takes up to a second for each. So one kernel serves
# them all, and a pair gets its own only for a long conversion, or if models use it all the time.
OWN_KERNEL_FROM = 2**18
_EVERYDAY = {"float32", "float16", "bfloat16"}

_NUMBERS = {name: number for number, name in enumerate(DTYPES)}
_WORDS = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "u128"}
# A plan has room for a few axes, or for as many as `MOST` items can have. Those just fit in the
# 1,024 bytes that OpenCL promises for a kernel's arguments.
_FEW_AXES, _MANY_AXES = 4, 30
_TILE = 32
_BANK = 4


class Launch(NamedTuple):
    """A `Plan` is two offsets and then `fields`. These offsets add to those of the call."""

    variant: Variant
    groups: int
    offset: int
    source_offset: int
    fields: bytes


Launches = tuple[Launch, ...]


@functools.lru_cache(256)
def fill(skew: int, nbytes: int, pattern: bytes, group_size: int) -> Launches:
    word = bytes(pattern[(byte - skew) % len(pattern)] for byte in range(WIDEST))
    launches = []
    for first in range(0, skew + nbytes, MOST):
        start, stop = max(skew - first, 0), min(skew + nbytes - first, MOST)
        groups = _ceil(stop, WIDEST * group_size)
        fields = struct.pack("II", start, stop) + word
        launches.append(Launch(Variant("fill"), groups, first - skew, 0, fields))
    return tuple(launches)


@functools.lru_cache(1024)
def convert(
    skew: int, dtype: str, source_skew: int, source_dtype: str, count: int, group_size: int
) -> Launches:
    size, source_size = DTYPES[dtype], DTYPES[source_dtype]
    kinds = _NUMBERS[source_dtype], _NUMBERS[dtype], source_size, size
    # The wide end moves at most two words for each thread, since more would not coalesce.
    vector = min(WIDEST // min(size, source_size), 2 * WIDEST // max(size, source_size))
    variant, lead = Variant("convert"), None
    if count >= OWN_KERNEL_FROM or {dtype, source_dtype} <= _EVERYDAY:
        variant = Variant.of(
            "convert",
            FROM=_NUMBERS[source_dtype],
            TO=_NUMBERS[dtype],
            VECTOR=vector,
            Source=_WORDS[source_size],
            Target=_WORDS[size],
            SOURCE_LANES=min(vector, WIDEST // source_size),
            LANES=min(vector, WIDEST // size),
        )
        lead = _lead(vector, (skew, size), (source_skew, source_size))

    launches = []
    for first in range(0, count, MOST):
        length = min(count - first, MOST)
        head = length if lead is None else min(lead, length)
        vectors = (length - head) // vector
        singles = length - vectors * vector
        groups = _ceil(vectors + singles, group_size)
        fields = struct.pack("3I4B", head, vectors, singles, *kinds)
        launches.append(Launch(variant, groups, first * size, first * source_size, fields))
    return tuple(launches)


def _lead(vector: int, *ends: tuple[int, int]) -> int | None:
    """Return after how many elements both ends are aligned for vectors, if they ever are."""
    for lead in range(vector):
        if all((skew + lead * size) % min(vector * size, WIDEST) == 0 for skew, size in ends):
            return lead
    return None


@functools.lru_cache(1024)
def copy_strided(
    skew: int,
    strides: tuple[int, ...],
    source_skew: int,
    source_strides: tuple[int, ...],
    itemsize: int,
    shape: tuple[int, ...],
    group_size: int,
) -> Launches:
    whole = geometry_of(itemsize, shape, strides, source_strides)
    steps = (step for axis in whole.axes for step in (axis.target, axis.source))
    width = math.gcd(WIDEST, whole.run, skew + whole.target, source_skew + whole.source, *steps)
    return tuple(
        _transposition(piece, skew, source_skew) or _word_copy(piece, group_size)
        for piece in whole.in_words(width).pieces(MOST)
    )


def _word_copy(piece: Geometry, group_size: int) -> Launch:
    room, axes = _pack_axes(piece.axes)
    per_thread = _words_per_thread(piece.run) if room == _FEW_AXES else 1  # Quicker to compile.
    return Launch(
        Variant.of("copy_strided", Word=_WORDS[piece.run], AXES=room, WORDS_PER_THREAD=per_thread),
        _ceil(piece.runs, per_thread * group_size),
        piece.target,
        piece.source,
        struct.pack("II", piece.runs, len(piece.axes)) + axes,
    )


def _transposition(piece: Geometry, skew: int, source_skew: int) -> Launch | None:
    """Plan a tiled copy, if the two ends run along different axes that would fill its tiles."""
    if not 2 <= len(piece.axes) <= 2 + _FEW_AXES:
        return None
    x, *others = piece.axes
    y = min(others, key=lambda axis: abs(axis.source) or math.inf)
    if not 0 < abs(y.source) < abs(x.source) or min(x.length, y.length) < _TILE // 2:
        return None
    others.remove(y)

    size, pack = piece.run, 1
    if size < _BANK and x.target == y.source == size:
        steps = (step for axis in others for step in (axis.target, axis.source))
        starts = skew + piece.target, source_skew + piece.source
        lengths = x.length * size, y.length * size
        if math.gcd(_BANK, x.source, y.target, *starts, *lengths, *steps) == _BANK:
            pack = _BANK // size
    cells = x.length // pack, y.length // pack
    tiles = [_ceil(length, _TILE) for length in cells]
    room, axes = _pack_axes(others)
    word, slot = _WORDS[size * pack], _WORDS[max(size, _BANK)]
    return Launch(
        Variant.of("transpose", Word=word, Slot=slot, PACK=pack, AXES=room),
        math.prod(tiles) * math.prod(axis.length for axis in others),
        piece.target,
        piece.source,
        struct.pack("4q", x.target, x.source, y.target, y.source)
        + b"".join(map(_divisor, tiles))
        + struct.pack("3I4x", *cells, len(others))
        + axes,
    )


def copy_batch(width: int, pieces: int, nbytes: int, group_size: int) -> Iterator[Launch]:
    """Plan for pieces whose addresses and length are all multiples of `width`."""
    per_thread = _words_per_thread(width)
    variant = Variant.of("copy_batch", Word=_WORDS[width], WORDS_PER_THREAD=per_thread)
    for start in range(0, nbytes, MOST * width):
        words = min((nbytes - start) // width, MOST)
        for first in range(0, pieces, MOST // words):
            count = min(pieces - first, MOST // words) * words
            fields = struct.pack("II", count, first) + _divisor(words)
            yield Launch(variant, _ceil(count, per_thread * group_size), start, start, fields)


def _words_per_thread(width: int) -> int:
    """A card reaches its bandwidth only with about 16 bytes in flight for each thread."""
    return min(WIDEST // width, 4)


def _pack_axes(axes: Sequence[Axis]) -> tuple[int, bytes]:
    room = _FEW_AXES if len(axes) <= _FEW_AXES else _MANY_AXES
    padded = [*axes, *[Axis(1, 0, 0)] * (room - len(axes))]
    return room, b"".join(
        struct.pack("qq", axis.target, axis.source) + _divisor(axis.length) for axis in padded
    )


def _divisor(length: int) -> bytes:
    shift = (length - 1).bit_length()
    return struct.pack("3I4x", length, (2**shift - length) * 2**32 // length + 1, shift)


def _ceil(count: int, unit: int) -> int:
    return -(-count // unit)

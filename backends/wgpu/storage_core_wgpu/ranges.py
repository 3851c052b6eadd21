"""Reads, writes, fills and copies any range of bytes.

WebGPU copies only whole 4-byte words. A range that starts or ends inside a word is written by a
shader, which merges it with that word's other bytes on the device. The queue runs one shader at a
time, so writes to neighbouring bytes cannot undo each other.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

import wgpu

from storage_core_wgpu.gpu import WORD, Gpu, Range, align_down, align_up

# Bounds staging memory, and is within WebGPU's guaranteed limits on a binding and a dispatch.
CHUNK = 16 * 2**20

# This mirrors bytes.wgsl.
_JOB = struct.Struct("<16sIII")


def chunks(count: int, itemsize: int = 1) -> Iterator[tuple[int, int]]:
    """Split a number of elements into the first element and the length of each chunk."""
    most = CHUNK // itemsize
    return ((done, min(most, count - done)) for done in range(0, count, most))


def read(gpu: Gpu, buffer: wgpu.GPUBuffer, offset: int, target: memoryview) -> None:
    skip = offset % WORD
    for done, size in chunks(target.nbytes):
        words = gpu.read_words(buffer, offset + done - skip, align_up(skip + size))
        target[done : done + size] = words[skip : skip + size]


def write(gpu: Gpu, buffer: wgpu.GPUBuffer, offset: int, source: memoryview) -> None:
    head = min(-offset % WORD, source.nbytes)
    body = align_down(source.nbytes - head)
    for done, size in chunks(body):
        start = head + done
        gpu.write_words(buffer, offset + start, source[start : start + size])
    for start, stop in ((0, head), (head + body, source.nbytes)):
        if start < stop:
            word = bytes((offset + start) % WORD) + source[start:stop]
            fill(gpu, buffer, offset + start, stop - start, word.ljust(WORD))


def fill(gpu: Gpu, buffer: wgpu.GPUBuffer, offset: int, nbytes: int, pattern: bytes) -> None:
    """Write a range of what the buffer would hold if `pattern` repeated from its start."""
    for done, size in chunks(nbytes):
        part = Range(buffer, offset + done, size)
        if not any(pattern) and part.offset % WORD == size % WORD == 0:
            gpu.clear_words(part)
        else:
            job = _JOB.pack(pattern * (16 // len(pattern)), part.start, part.start + size, 0)
            gpu.dispatch("bytes.fill", part.words, job, part)


def copy(
    gpu: Gpu,
    target: wgpu.GPUBuffer,
    offset: int,
    source: wgpu.GPUBuffer,
    source_offset: int,
    nbytes: int,
) -> None:
    for done, size in chunks(nbytes):
        to, origin = Range(target, offset + done, size), Range(source, source_offset + done, size)
        if to.offset % WORD == origin.offset % WORD == size % WORD == 0:
            gpu.copy_words(to, origin)
        else:
            job = _JOB.pack(b"", to.start, to.start + size, origin.start)
            gpu.dispatch("bytes.copy", to.words, job, to, origin)

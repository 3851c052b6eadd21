"""Moves any range of bytes on one WebGPU device.

WebGPU copies only whole 4-byte words, and never within one buffer. A range that starts or ends
inside a word is written by a shader, which merges it with that word's other bytes on the device.
The queue runs one shader at a time, so writes to neighbouring bytes cannot undo each other.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources

import wgpu

WORD = 4
USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST

# Bounds staging memory, and is within WebGPU's guaranteed limits on a binding and a dispatch.
CHUNK = 16 * 2**20

# The strictest alignment that a device may demand of a binding's offset.
_BINDING_ALIGNMENT = 256

# These mirror bytes.wgsl.
_JOB = struct.Struct("<16sIII4x")
_WORKGROUP_BYTES = 256 * WORD


def align_down(offset: int, alignment: int = WORD) -> int:
    return offset - offset % alignment


def align_up(offset: int) -> int:
    return offset + -offset % WORD


def _chunks(nbytes: int) -> Iterator[tuple[int, int]]:
    """Split a length into offsets and sizes."""
    return ((done, min(CHUNK, nbytes - done)) for done in range(0, nbytes, CHUNK))


class Gpu:
    """An open device. Every method is complete on return, and safe on any thread."""

    def __init__(self, adapter: wgpu.GPUAdapter) -> None:
        # Without this the device gets WebGPU's defaults, such as 256 MiB for a buffer.
        self.device = adapter.request_device_sync(required_limits=adapter.limits)
        self._lock = threading.Lock()
        self._pipelines: dict[str, wgpu.GPUComputePipeline] = {}
        self._job = self.device.create_buffer(
            size=_JOB.size, usage=wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        )

    def create_buffer(self, nbytes: int) -> wgpu.GPUBuffer:
        return self.device.create_buffer(size=align_up(nbytes), usage=USAGE)

    def check_usable(self, buffer: wgpu.GPUBuffer) -> None:
        """Raise ValueError for a user's buffer with which a submission would abort the process."""
        if buffer.usage & USAGE != USAGE:
            raise ValueError("the buffer needs the usages STORAGE, COPY_SRC and COPY_DST")
        if buffer.map_state != "unmapped":
            raise ValueError("the buffer is mapped; unmap it first")
        try:
            with self._lock:
                self._bind("fill", [_binding(buffer, 0, WORD)])
        except wgpu.GPUValidationError as error:
            raise ValueError(
                "the buffer is destroyed or belongs to another GPUDevice; "
                "create it on the one that storage_core.runtime() gives"
            ) from error

    def read(self, buffer: wgpu.GPUBuffer, offset: int, target: memoryview) -> None:
        skip = offset % WORD
        for done, size in _chunks(target.nbytes):
            with self._lock:
                words = self.device.queue.read_buffer(
                    buffer, offset + done - skip, align_up(skip + size)
                )
            target[done : done + size] = memoryview(words)[skip : skip + size]

    def write(self, buffer: wgpu.GPUBuffer, offset: int, source: memoryview) -> None:
        head = min(-offset % WORD, source.nbytes)
        body = align_down(source.nbytes - head)
        for done, size in _chunks(body):
            start = head + done
            with self._work():
                self.device.queue.write_buffer(buffer, offset + start, source[start : start + size])
        for start, stop in ((0, head), (head + body, source.nbytes)):
            if start < stop:
                word = bytes((offset + start) % WORD) + source[start:stop]
                self.fill(buffer, offset + start, stop - start, word.ljust(WORD))

    def fill(self, buffer: wgpu.GPUBuffer, offset: int, nbytes: int, pattern: bytes) -> None:
        """Write a range of what the buffer would hold if `pattern` repeated from its start."""
        for done, size in _chunks(nbytes):
            start = offset + done
            with self._work() as encoder:
                if not any(pattern) and start % WORD == size % WORD == 0:
                    encoder.clear_buffer(buffer, start, size)
                else:
                    self._dispatch(encoder, "fill", size, [(buffer, start)], pattern)

    def copy(
        self,
        target: wgpu.GPUBuffer,
        offset: int,
        source: wgpu.GPUBuffer,
        source_offset: int,
        nbytes: int,
    ) -> None:
        for done, size in _chunks(nbytes):
            with self._work() as encoder:
                self._copy_chunk(encoder, target, offset + done, source, source_offset + done, size)

    def _copy_chunk(
        self,
        encoder: wgpu.GPUCommandEncoder,
        target: wgpu.GPUBuffer,
        offset: int,
        source: wgpu.GPUBuffer,
        start: int,
        nbytes: int,
    ) -> None:
        if source is target:
            first, start = align_down(start), start % WORD
            source = self.create_buffer(start + nbytes)
            encoder.copy_buffer_to_buffer(target, first, source, 0, source.size)
        if offset % WORD == start % WORD == nbytes % WORD == 0:
            encoder.copy_buffer_to_buffer(source, start, target, offset, nbytes)
        else:
            self._dispatch(encoder, "copy", nbytes, [(target, offset), (source, start)])

    @contextmanager
    def _work(self) -> Iterator[wgpu.GPUCommandEncoder]:
        """Give an encoder, then submit it and wait. The lock keeps `_job` for one dispatch."""
        with self._lock:
            encoder = self.device.create_command_encoder()
            yield encoder
            self.device.queue.submit([encoder.finish()])
            self.device.queue.on_submitted_work_done_sync()

    def _dispatch(
        self,
        encoder: wgpu.GPUCommandEncoder,
        shader: str,
        nbytes: int,
        places: list[tuple[wgpu.GPUBuffer, int]],
        pattern: bytes = b"\0",
    ) -> None:
        """Run a shader on `nbytes` at each buffer and offset: the output, then any input."""
        start, input_start = (offset % _BINDING_ALIGNMENT for _, offset in (places[0], places[-1]))
        job = _JOB.pack(pattern * (16 // len(pattern)), start, start + nbytes, input_start)
        self.device.queue.write_buffer(self._job, 0, job)
        bindings = [_binding(buffer, offset, nbytes) for buffer, offset in places]
        group = self._bind(shader, bindings)
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(self._pipeline(shader))
        compute.set_bind_group(0, group)
        compute.dispatch_workgroups((start % WORD + nbytes - 1) // _WORKGROUP_BYTES + 1)
        compute.end()

    def _bind(self, shader: str, bindings: list[dict[str, object]]) -> wgpu.GPUBindGroup:
        return self.device.create_bind_group(
            layout=self._pipeline(shader).get_bind_group_layout(0),
            entries=[
                {"binding": number, "resource": binding}
                for number, binding in enumerate([_binding(self._job, 0, _JOB.size), *bindings])
            ],
        )

    def _pipeline(self, shader: str) -> wgpu.GPUComputePipeline:
        if shader not in self._pipelines:
            code = resources.files("storage_core_wgpu").joinpath("bytes.wgsl").read_text("utf-8")
            module = self.device.create_shader_module(code=code)
            self._pipelines[shader] = self.device.create_compute_pipeline(
                layout="auto", compute={"module": module, "entry_point": shader}
            )
        return self._pipelines[shader]


def _binding(buffer: wgpu.GPUBuffer, offset: int, nbytes: int) -> dict[str, object]:
    """Describe the smallest part of a buffer that holds a range and can be bound."""
    first = align_down(offset, _BINDING_ALIGNMENT)
    return {"buffer": buffer, "offset": first, "size": align_up(offset + nbytes) - first}

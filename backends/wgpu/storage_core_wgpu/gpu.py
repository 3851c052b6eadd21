"""An open WebGPU device: its buffers, its shaders, and the submission of work to it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import resources
from typing import NamedTuple

import wgpu

from storage_core_wgpu.worker import Worker

WORD = 4
USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST

# The strictest alignment that a device may demand of a binding's offset.
BINDING_ALIGNMENT = 256

# Every shader has this workgroup size, and a `Job` of at most this size.
_WORKGROUP = 256
_JOB_BYTES = 512

# Read now, since a finalizer at exit can import nothing.
_SOURCES = {
    name: resources.files("storage_core_wgpu").joinpath(f"{name}.wgsl").read_text("utf-8")
    for name in ("bytes", "convert", "strided")
}

# What every device can run in one dispatch.
MOST_INVOCATIONS = 65535 * _WORKGROUP


def align_down(offset: int, alignment: int = WORD) -> int:
    return offset - offset % alignment


def align_up(offset: int, alignment: int = WORD) -> int:
    return offset + -offset % alignment


class Range(NamedTuple):
    """Bytes of a buffer."""

    buffer: wgpu.GPUBuffer
    offset: int
    nbytes: int

    @property
    def start(self) -> int:
        """Where a shader finds the first byte in the range's binding."""
        return self.offset % BINDING_ALIGNMENT

    @property
    def end(self) -> int:
        return self.offset + self.nbytes

    @property
    def words(self) -> int:
        """How many words the range touches."""
        return align_up(self.offset % WORD + self.nbytes) // WORD

    def part(self, skip: int, nbytes: int) -> Range:
        return Range(self.buffer, self.offset + skip, nbytes)

    def binding(self) -> dict[str, object]:
        """Describe the smallest part of the buffer that holds the range and can be bound."""
        size = align_up(self.start + self.nbytes)
        return {"buffer": self.buffer, "offset": self.offset - self.start, "size": size}


class Gpu:
    """An open device. Every method is complete on return, and safe on any thread."""

    def __init__(self, adapter: wgpu.GPUAdapter) -> None:
        self._worker = Worker()
        # Without the limits the device gets WebGPU's defaults, such as 256 MiB for a buffer.
        self.device = self._worker.run(
            lambda: adapter.request_device_sync(required_limits=adapter.limits)
        )
        self._shaders = self._worker.run(_Shaders, self.device)
        # Shaders count bytes in 32 bits, and a binding is rounded outwards at both ends.
        binding_limit: int = min(self.device.limits["max-storage-buffer-binding-size"], 2**31)
        self.largest_range = binding_limit - 2 * BINDING_ALIGNMENT

    def create_buffer(self, nbytes: int) -> wgpu.GPUBuffer:
        return self._worker.run(_create_buffer, self.device, nbytes)

    def check_usable(self, buffer: wgpu.GPUBuffer) -> None:
        """Raise ValueError for a user's buffer with which a submission would abort the process."""
        if buffer.usage & USAGE != USAGE:
            raise ValueError("the buffer needs the usages STORAGE, COPY_SRC and COPY_DST")
        if buffer.map_state != "unmapped":
            raise ValueError("the buffer is mapped; unmap it first")
        try:
            self._worker.run(self._shaders.bind, "bytes.fill", [Range(buffer, 0, WORD)])
        except wgpu.GPUValidationError as error:
            raise ValueError(
                "the buffer is destroyed or belongs to another GPUDevice; "
                "create it on the one that storage_core.runtime() gives"
            ) from error

    def read_words(self, buffer: wgpu.GPUBuffer, offset: int, nbytes: int) -> memoryview:
        read = self._read_at_exit if sys.is_finalizing() else self.device.queue.read_buffer
        return memoryview(self._worker.run(read, buffer, offset, nbytes))

    def write_words(self, buffer: wgpu.GPUBuffer, offset: int, source: memoryview) -> None:
        self._submit(lambda _: self.device.queue.write_buffer(buffer, offset, source))

    def clear_words(self, target: Range) -> None:
        self._submit(lambda encoder: encoder.clear_buffer(*target))

    def copy_words(self, target: Range, source: Range) -> None:
        def record(encoder: wgpu.GPUCommandEncoder) -> None:
            origin = self._apart(encoder, source, target)
            encoder.copy_buffer_to_buffer(origin.buffer, origin.offset, *target)

        self._submit(record)

    def dispatch(
        self, shader: str, invocations: int, job: bytes, target: Range, *sources: Range
    ) -> None:
        """Run "file.entry_point", binding its `Job`, the target and any source in that order."""

        def record(encoder: wgpu.GPUCommandEncoder) -> None:
            ranges = [target, *(self._apart(encoder, source, target) for source in sources)]
            self._shaders.record(encoder, shader, invocations, job, ranges)

        self._submit(record)

    def _apart(self, encoder: wgpu.GPUCommandEncoder, source: Range, target: Range) -> Range:
        """WebGPU cannot read and write one buffer at once, so copy such a source out first."""
        if source.buffer is not target.buffer:
            return source
        scratch = _create_buffer(self.device, source.start + source.nbytes)
        first = source.offset - source.start
        encoder.copy_buffer_to_buffer(source.buffer, first, scratch, 0, scratch.size)
        return Range(scratch, source.start, source.nbytes)

    def _submit(self, record: Callable[[wgpu.GPUCommandEncoder], object]) -> None:
        def work() -> None:
            encoder = self.device.create_command_encoder()
            record(encoder)
            self.device.queue.submit([encoder.finish()])
            self._wait(self.device.queue.on_submitted_work_done_async())

        self._worker.run(work)

    def _wait(self, promise: wgpu.GPUPromise[None]) -> None:
        if sys.is_finalizing():
            # Python has stopped the thread on which wgpu-py polls, and it has no public poll.
            self.device._poll_wait()
        promise.sync_wait()

    def _read_at_exit(self, buffer: wgpu.GPUBuffer, offset: int, nbytes: int) -> memoryview:
        """Do the work of `read_buffer`, which would wait for that stopped thread."""
        staging = self.device.create_buffer(size=nbytes, usage="COPY_DST|MAP_READ")
        self.copy_words(Range(staging, 0, nbytes), Range(buffer, offset, nbytes))
        self._wait(staging.map_async("READ"))
        return memoryview(staging.read_mapped())


class _Shaders:
    """A device's pipelines, each compiled at its first use. For the worker's thread alone."""

    def __init__(self, device: wgpu.GPUDevice) -> None:
        self._device = device
        self._pipelines: dict[str, wgpu.GPUComputePipeline] = {}
        self._job = device.create_buffer(
            size=_JOB_BYTES, usage=wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        )

    def record(
        self,
        encoder: wgpu.GPUCommandEncoder,
        shader: str,
        invocations: int,
        job: bytes,
        ranges: list[Range],
    ) -> None:
        """Record a dispatch, which must be submitted before the next replaces its job."""
        self._device.queue.write_buffer(self._job, 0, job)
        group = self.bind(shader, ranges)
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(self._pipeline(shader))
        compute.set_bind_group(0, group)
        compute.dispatch_workgroups(-(-invocations // _WORKGROUP))
        compute.end()

    def bind(self, shader: str, ranges: list[Range]) -> wgpu.GPUBindGroup:
        return self._device.create_bind_group(
            layout=self._pipeline(shader).get_bind_group_layout(0),
            entries=[
                {"binding": number, "resource": bound.binding()}
                for number, bound in enumerate([Range(self._job, 0, _JOB_BYTES), *ranges])
            ],
        )

    def _pipeline(self, shader: str) -> wgpu.GPUComputePipeline:
        if shader not in self._pipelines:
            file, entry_point = shader.split(".")
            module = self._device.create_shader_module(code=_SOURCES[file])
            self._pipelines[shader] = self._device.create_compute_pipeline(
                layout="auto", compute={"module": module, "entry_point": entry_point}
            )
        return self._pipelines[shader]


def _create_buffer(device: wgpu.GPUDevice, nbytes: int) -> wgpu.GPUBuffer:
    return device.create_buffer(size=align_up(nbytes), usage=USAGE)

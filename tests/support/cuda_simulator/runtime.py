"""The simulated `cupy.cuda.runtime` and `cupy.cuda.driver`."""

import functools
import itertools
import threading
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

from tests.support.cuda_simulator import errors
from tests.support.cuda_simulator.errors import require
from tests.support.cuda_simulator.memory import PINNED, Memory
from tests.support.cuda_simulator.schedule import Queue, Schedule

DEVICES = 2
INVALID_DEVICE, NOT_READY, PEER_ACCESS_ALREADY_ENABLED = 101, 600, 704
FIRST_CONTEXT = 0xC000


@dataclass
class Failure:
    countdown: int
    only: str | None
    status: int
    happened: str | None = None  # the name of the call that failed


class Current(threading.local):
    selected = 0  # By `setDevice`. It decides only while no context is current.
    context = None  # The device whose context is current.

    def __init__(self):
        self.per_thread_queues = [Queue(device, blocking=True) for device in range(DEVICES)]


def call(method):
    """Make a method atomic, counted, and able to fail on request."""

    @functools.wraps(method)
    def wrapper(self, *args):
        with self.schedule.lock:
            self.enter(method.__name__)
            return method(self, *args)

    return wrapper


class Runtime:
    CUDARuntimeError = errors.CUDARuntimeError
    cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor = 75, 76
    cudaDevAttrMemoryPoolsSupported = 115
    eventDisableTiming = 2
    hostAllocPortable = 1
    memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice = 1, 2, 3
    memoryTypeUnregistered, memoryTypeHost, memoryTypeDevice, memoryTypeManaged = range(4)
    streamNonBlocking = 1
    streamLegacy, streamPerThread = 1, 2

    def __init__(self, hip):
        self.is_hip = hip
        self.contexts = set()
        self.memory = Memory()
        self.schedule = Schedule(DEVICES)
        self.calls = Counter()
        self.failure = None
        self.peers = set()
        self.compute_capability = 9, 0
        self.streams = {}
        self.events = {}
        self._current = Current()
        self._handles = itertools.count(0x1000, 0x10)

    def enter(self, name):
        self.calls[name] += 1
        if name != "deviceCanAccessPeer":
            self.bind(self.getDevice())
        failure = self.failure
        if failure and failure.only in (None, name):
            failure.countdown -= 1
            if failure.countdown == 0:
                failure.happened = name
                raise self.CUDARuntimeError(failure.status)

    def bind(self, device):
        """Make a device's context current, or none. Its first use makes it, at a great cost."""
        self._current.context = device
        self.contexts |= {device} - {None}

    def queue(self, stream):
        """Return the queue behind a handle, which must be one of the current device's."""
        device = self.getDevice()
        if stream in (0, self.streamLegacy):
            return self.schedule.legacy[device]
        if stream == self.streamPerThread:
            return self._current.per_thread_queues[device]
        queue = self.streams.get(stream)
        require(queue, f"use after free: {stream:#x} is not a live stream")
        require(queue.device == device, f"wrong device: stream of {queue.device} used on {device}")
        return queue

    def check_status(self, status):
        if status:
            raise self.CUDARuntimeError(status)

    # Devices

    def getDeviceCount(self):
        return DEVICES

    def getDeviceProperties(self, device):
        common = {"totalGlobalMem": self.memory.capacity[device]}
        if self.is_hip:
            return {"name": b"ROCm simulator", "gcnArchName": b"gfx942", **common}
        return {"name": b"CUDA simulator", **common}

    def deviceGetAttribute(self, attrib, device):
        known = {self.cudaDevAttrMemoryPoolsSupported: 1}
        known[self.cudaDevAttrComputeCapabilityMajor] = self.compute_capability[0]
        known[self.cudaDevAttrComputeCapabilityMinor] = self.compute_capability[1]
        return known.get(attrib, 0)

    def getDevice(self):
        current = self._current
        return current.selected if current.context is None else current.context

    def setDevice(self, device):
        if device not in range(DEVICES):
            raise self.CUDARuntimeError(INVALID_DEVICE)
        self._current.selected = device
        self.bind(device)

    @call
    def deviceSynchronize(self):
        self.schedule.finish_device(self.getDevice())

    @call
    def deviceCanAccessPeer(self, device, peerDevice):
        # One way only, so that the tests meet a GPU that a peer can reach, and one that none can.
        return int((device, peerDevice) == (0, 1))

    @call
    def deviceEnablePeerAccess(self, peerDevice):
        link = (self.getDevice(), peerDevice)
        require(link[0] != link[1], "wrong device: a device cannot be its own peer")
        if link in self.peers:
            raise self.CUDARuntimeError(PEER_ACCESS_ALREADY_ENABLED)
        self.peers.add(link)

    # Memory

    @call
    def malloc(self, size):
        return self.memory.allocate(self.getDevice(), size)

    @call
    def free(self, ptr):
        self.memory.free(self.getDevice(), ptr)

    @call
    def mallocAsync(self, size, stream):
        require(not self.is_hip, "CuPy's ROCm build has no mallocAsync")
        queue = self.queue(stream)
        block = self.memory.blocks[self.memory.allocate(queue.device, size)]
        block.queue, block.allocation = queue, self.schedule.add(queue)
        return block.address

    @call
    def freeAsync(self, ptr, stream):
        queue = self.queue(stream)
        require(self.memory.device_span(queue.device, ptr).block.queue, "not from mallocAsync")
        self.schedule.add(queue, lambda: self.memory.free(queue.device, ptr))

    @call
    def hostAlloc(self, size, flags):
        require(flags & self.hostAllocPortable, "memory pinned for one device only")
        return self.memory.allocate(PINNED, size)

    @call
    def freeHost(self, ptr):
        self.memory.free(PINNED, ptr)

    @call
    def pointerGetAttributes(self, ptr):
        block = self.memory.find(ptr)
        if block is None:
            return SimpleNamespace(type=self.memoryTypeUnregistered, device=-2)
        if block.place == PINNED:
            return SimpleNamespace(type=self.memoryTypeHost, device=0)
        return SimpleNamespace(type=self.memoryTypeDevice, device=block.place)

    @call
    def memcpyAsync(self, dst, src, size, kind, stream):
        queue = self.queue(stream)
        on_device = functools.partial(self.memory.device_span, queue.device)
        target, source = {
            self.memcpyHostToDevice: (on_device, self.memory.host_span),
            self.memcpyDeviceToHost: (self.memory.host_span, on_device),
            self.memcpyDeviceToDevice: (on_device, on_device),
        }[kind]
        self._copy(queue, target(dst, size), source(src, size))

    @call
    def memcpyPeerAsync(self, dst, dstDevice, src, srcDevice, size, stream):
        target = self.memory.device_span(dstDevice, dst, size)
        self._copy(self.queue(stream), target, self.memory.device_span(srcDevice, src, size))

    @call
    def memsetAsync(self, ptr, value, size, stream):
        queue = self.queue(stream)
        target = self.memory.device_span(queue.device, ptr, size)
        self.schedule.add(queue, lambda: target.data.fill(value), [target])

    def _copy(self, queue, target, source):
        require(not target.overlaps(source), "overlap: a copy's two ranges share bytes")

        def copy():
            target.array()[:] = source.array()

        self.schedule.add(queue, copy, [target, source])

    # Streams and events

    @call
    def streamCreateWithFlags(self, flags):
        stream = next(self._handles)
        self.streams[stream] = Queue(self.getDevice(), blocking=not flags & self.streamNonBlocking)
        return stream

    def streamDestroy(self, stream):
        # Finalizers call this, so it takes no lock. Work already queued still runs.
        self.bind(self.getDevice())
        self.queue(stream)
        del self.streams[stream]

    @call
    def streamSynchronize(self, stream):
        self.schedule.finish(self.schedule.add(self.queue(stream)))

    @call
    def streamWaitEvent(self, stream, event):
        self.schedule.add(self.queue(stream), after=self._recorded(event))

    @call
    def eventCreateWithFlags(self, flags):
        event = next(self._handles)
        self.events[event] = SimpleNamespace(device=self.getDevice(), operation=None)
        return event

    @call
    def eventRecord(self, event, stream):
        queue, state = self.queue(stream), self.events[event]
        require(state.device == queue.device, "wrong device: an event on another device's stream")
        state.operation = self.schedule.add(queue)

    def eventQuery(self, event):
        with self.schedule.lock:
            try:
                self.enter("eventQuery")
            except self.CUDARuntimeError as error:
                return error.status
            return 0 if self.schedule.query(self._recorded(event)) else NOT_READY

    @call
    def eventSynchronize(self, event):
        self.schedule.finish(self._recorded(event))

    def _recorded(self, event):
        operation = self.events[event].operation
        require(operation, "an event that was never recorded orders nothing")
        return operation


class Driver:
    """Each device has one context. A new thread has none current."""

    CUDADriverError = errors.CUDADriverError

    def __init__(self, runtime):
        self._runtime = runtime

    def __getattribute__(self, name):
        if name.startswith(("ctx", "stream")):
            require(not self._runtime.is_hip, f"CuPy's ROCm build has no {name}")
        return super().__getattribute__(name)

    def streamGetCtx(self, stream):
        require(
            stream in self._runtime.streams, f"the driver would crash on the stream {stream:#x}"
        )
        return FIRST_CONTEXT + self._runtime.streams[stream].device

    def ctxGetCurrent(self):
        device = self._runtime._current.context
        return 0 if device is None else FIRST_CONTEXT + device

    def ctxSetCurrent(self, ctx):
        device = ctx - FIRST_CONTEXT if ctx else None
        require(not ctx or device in self._runtime.contexts, f"{ctx:#x} is no context")
        self._runtime.bind(device)

    def ctxGetDevice(self):
        require(self.ctxGetCurrent(), "no context is current")
        return self._runtime.getDevice()

"""The simulated `cupy.cuda`, and the controls that tests have over it."""

import contextlib
import functools

from tests.support.cuda_simulator import kernels
from tests.support.cuda_simulator.errors import UNKNOWN, require
from tests.support.cuda_simulator.runtime import Driver, Failure, Runtime


class Stream:
    """Like CuPy's, it destroys the stream that it made when it is finalized."""

    runtime = None
    _owned = False

    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else self.runtime.streamCreateWithFlags(int(non_blocking))
        self.device_id = -1 if null else self.runtime.getDevice()
        self._owned = not null

    def __del__(self):
        if self._owned:
            self.runtime.streamDestroy(self.ptr)

    def __cuda_stream__(self):
        return 0, self.ptr

    @classmethod
    def from_external(cls, obj):
        stream = cls(null=True)
        stream._foreign = obj
        _, stream.ptr = obj.__cuda_stream__()
        return stream

    def synchronize(self):
        self.runtime.streamSynchronize(self.ptr)


class Compiler:
    """Both `compiler` and `nvrtc`. An image is its text, which `Module` builds for the host."""

    def __init__(self, calls):
        self._calls = calls

    def compile_using_nvrtc(self, source, options, arch):
        self._calls["compile"] += 1
        require(arch.startswith("gfx") or int(arch) in self.getSupportedArchs(), f"no sm_{arch}")
        return source.encode(), {}

    def getSupportedArchs(self):
        return 75, 80, 86, 89, 90, 100, 120  # Like NVRTC 13, none before Turing.

    def getVersion(self):
        return 0, 0  # No real one has it, so a real driver never gets these images from the cache.


class Module:
    """Like CuPy's, it works only on the device that was current when it was loaded."""

    runtime = None

    def load(self, cubin):
        self.library = kernels.build(cubin)
        self._device = self.runtime.getDevice()

    def get_function(self, name):
        require(hasattr(self.library, name), f"there is no kernel named {name}")

        def function(grid, block, args, *, stream):
            self.launch(grid, block, args, stream.ptr)

        return function

    def launch(self, grid, block, args, stream):
        runtime, device = self.runtime, self._device
        with runtime.schedule.lock:
            runtime.enter("launchKernel")
            queue = runtime.queue(stream)
            require(queue.device == device, f"wrong device: a kernel loaded on {device}")
            launch = kernels.Launch(self.library, runtime.memory, device, grid, block, args)
            runtime.schedule.add(queue, launch.run, launch.spans)


class Simulator:
    """`calls` counts the calls by name; `memory.capacity` is each device's size, and "pinned"'s."""

    def __init__(self, hip=False):
        runtime = self.runtime = Runtime(hip)
        self.driver = Driver(runtime)
        self.compiler = self.nvrtc = Compiler(runtime.calls)
        self.Stream = type("Stream", (Stream,), {"runtime": runtime})
        self.Stream.null = self.Stream(null=True)
        self.Module = type("Module", (Module,), {"runtime": runtime})
        self.memory = runtime.memory
        self.calls = runtime.calls
        self._schedule = runtime.schedule

    @contextlib.contextmanager
    def hold(self, stream=None, device=0):
        """Keep later work on a native stream, or on `device`'s default one, from starting.

        A thread that waits for such work blocks until the `with` block ends.
        """
        with self._schedule.lock:
            gate = self._schedule.add(self._queue(stream, device))
            gate.held = True
        try:
            yield
        finally:
            with self._schedule.lock:
                self._schedule.release(gate)

    def delay(self, stream=None, device=0):
        """Queue work so slow that no query sees it end. A wait on the host gets past it."""
        with self._schedule.lock:
            self._schedule.add(self._queue(stream, device)).slow = True

    @contextlib.contextmanager
    def failing(self, nth=1, *, only=None, status=UNKNOWN):
        """Fail the `nth` call from now, or the `nth` named `only`. Status 2 is out of memory."""
        self.runtime.failure = Failure(nth, only, status)
        try:
            yield self.runtime.failure
        finally:
            self.runtime.failure = None

    @contextlib.contextmanager
    def room(self, place, nbytes):
        """Leave only `nbytes` free on a device index, or in "pinned" memory."""
        capacity = self.memory.capacity[place]
        self.memory.capacity[place] = self.memory.used[place] + nbytes
        try:
            yield
        finally:
            self.memory.capacity[place] = capacity

    def live_allocations(self, place=None):
        """Count the blocks not yet freed: all, or those of a device index, or the "pinned" ones."""
        with self._schedule.lock:
            return sum(place in (None, block.place) for block in self.memory.blocks.values())

    def _queue(self, stream, device):
        if stream is None or stream.ptr == 0:
            return self._schedule.legacy[device]
        return self.runtime.streams[stream.ptr]


_shared = functools.cache(Simulator)


def shared(hip=False):
    """Return the process's one simulator of CUDA, or of ROCm, wherever it is installed."""
    return _shared(hip)

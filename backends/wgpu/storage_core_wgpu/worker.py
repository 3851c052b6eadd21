"""The thread that makes one device's calls to wgpu, one at a time.

A signal handler can run between any two lines on the main thread. Were that thread inside wgpu-py,
or holding a lock of ours, a handler that used the device would wait for it for ever. So callers
hold nothing: they queue a call and wait, and a handler's call simply takes the next turn.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

import wgpu

T = TypeVar("T")

_THREAD_NAME = "storage-core-wgpu"


class Worker:
    """Unlike `concurrent.futures`, this takes no lock that a signal handler could find held."""

    def __init__(self) -> None:
        if sys.is_finalizing():
            raise RuntimeError("Python is exiting and starts no threads; open the device earlier")
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        threading.Thread(target=_serve, args=[self._calls], name=_THREAD_NAME, daemon=True).start()
        # Not at exit, when the user's own exit handlers may still need the device.
        weakref.finalize(self, self._calls.put, None).atexit = False

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Call `function` on the thread, and return its result or raise its error."""
        if sys.is_finalizing():
            # Python has stopped the thread, but finalizers may still use the device.
            return function(*arguments)
        _require_progress()
        call = _Call(function, arguments)
        try:
            self._queue_and_wait(call)
        except BaseException:
            # After Ctrl-C the caller may reuse its memory, so the call must be over by then.
            self._queue_and_wait(_Call(lambda: None, ()))
            raise
        if call.errors:
            raise call.errors.pop()
        return call.result

    def _queue_and_wait(self, call: _Call[T]) -> None:
        self._calls.put(call.make)
        call.unfinished.acquire()


class _Call(Generic[T]):
    result: T

    def __init__(self, function: Callable[..., T], arguments: tuple[object, ...]) -> None:
        self._function = function
        self._arguments = arguments
        self.errors: list[BaseException] = []
        self.unfinished = threading.Lock()
        self.unfinished.acquire()

    def make(self) -> None:
        try:
            self.result = self._function(*self._arguments)
        except BaseException as error:
            self.errors.append(_translate(error))
        # The caller must find its buffers released when it wakes.
        del self._function, self._arguments
        self.unfinished.release()


def _serve(calls: SimpleQueue[Callable[[], None] | None]) -> None:
    while call := calls.get():
        call()
        del call


def _translate(error: BaseException) -> BaseException:
    """wgpu reports a full device as a validation error, which only its text tells apart."""
    if isinstance(error, wgpu.GPUError) and "not enough memory" in str(error).lower():
        full = MemoryError("wgpu has not enough memory left")
        full.__cause__ = error
        return full
    return error


def _require_progress() -> None:
    """Refuse a finalizer's call on a thread that would have to complete it."""
    thread = threading.current_thread()
    if thread.name == _THREAD_NAME or type(thread).__module__.startswith("wgpu."):
        raise RuntimeError(
            "the garbage collector ran a finalizer inside a call to wgpu, "
            "where the device cannot be used; use it outside the finalizer"
        )

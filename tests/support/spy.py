"""A backend that logs each call, holds the core to its promises, and can fail on demand.

Its streams run nothing until they must, so a missing wait gives wrong values.
"""

import contextlib
import types

from storage_core import backend
from tests.testing import right

FAST_PATHS = (backend.Fill, backend.Convert, backend.StridedCopy, backend.PeerCopy)
EVERYTHING = (backend.Streams, backend.Pinning, backend.Adoption, backend.BatchCopy, *FAST_PATHS)

_LABELS = {
    right.Handle: "",
    right.Pinned: "pinned.",
    right.Stream: "stream.",
    right.Event: "event.",
}
_MOVES = {"write", "read", "copy_from", "copy_peer", "fill", "convert"}
_MOVES |= {"copy_strided", "copy_batch"}


class Spy:
    """A new kind with the devices `first` and `second`, which have the given capabilities.

    Attributes:
        calls: The name of each call so far.
        live: The size of each device block and pinned block that has not been freed.
        declined: The names of the fast paths that return NotImplemented.
        room: How many bytes the blocks may take in all.
    """

    def __init__(self, install_backend, *capabilities, stage_from=None, **info):
        self.calls, self.live, self.declined = [], {}, set()
        self.room = 2**32
        self._fault = None
        self._capabilities, self._stage_from = capabilities, stage_from
        self._backend = (
            right.QueuedBackend() if backend.Streams in capabilities else right.Backend()
        )
        infos = [backend.DeviceInfo(name, **info) for name in ("first", "second")]
        plugin = types.SimpleNamespace(
            api_version=1,
            devices=lambda: infos,
            allocate=_Watched(self, self._backend, "").allocate,
            capability=self._capability,
        )
        self.kind = install_backend(lambda: plugin)
        self.first, self.second = f"{self.kind}:0", f"{self.kind}:1"

    def moves(self):
        """List the calls that moved bytes since the last time, and forget all calls."""
        calls, self.calls = self.calls, []
        return [name for name in calls if name in _MOVES]

    @contextlib.contextmanager
    def failing(self, error, *, nth=1, only=None, late=False):
        """Raise from the `nth` call, or `nth` named `only`: if `late`, after it did its work."""
        self._fault = types.SimpleNamespace(error=error, left=nth, only=only, late=late, hit=None)
        try:
            yield self._fault
        finally:
            self._fault = None

    def _capability(self, index, protocol):
        if protocol not in self._capabilities:
            return None
        implementation = self._backend.capability(index, protocol) or right.Capabilities()
        implementation.stage_from = self._stage_from
        labels = {backend.Streams: "streams.", backend.Pinning: "pinned."}
        return _Watched(self, implementation, labels.get(protocol, ""))

    def call(self, name, owner, function, arguments):
        self.calls.append(name)
        fault = self._fault
        if fault is not None and fault.only in (None, name):
            fault.left -= 1
            if fault.left == 0:
                fault.hit = name
                # A block that the core never saw, or that it gave back, is not the core's to leak.
                if name.endswith("free") or (fault.late and not name.endswith("allocate")):
                    self._perform(name, owner, function, arguments)
                raise fault.error
        return self._perform(name, owner, function, arguments)

    def _perform(self, name, owner, function, arguments):
        if name in self.declined:
            return NotImplemented
        _check_promises(name, owner, arguments)
        if name.endswith("allocate") and sum(self.live.copy().values()) + arguments[-1] > self.room:
            raise MemoryError("no room")
        result = function(*arguments)
        if name.endswith("allocate"):
            self.live[result] = arguments[-1]
        elif name.endswith("free"):
            del self.live[owner]
            owner.freed = True
        return result


class _Watched:
    """Stands in for an object of the backend, and sends each call on it through the spy."""

    def __init__(self, spy, target, label):
        self._spy, self._target, self._label = spy, target, label

    def __getattr__(self, name):
        member = getattr(self._target, name)
        if not callable(member):
            return member

        def method(*arguments):
            plain = [item._target if isinstance(item, _Watched) else item for item in arguments]
            result = self._spy.call(self._label + name, self._target, member, plain)
            label = _LABELS.get(type(result))
            return result if label is None else _Watched(self._spy, result, label)

        method.__name__ = name
        return method


def _check_promises(name, owner, arguments):
    assert not any(hasattr(item, "freed") for item in (owner, *arguments)), "used after free"
    ranges = []
    if name.endswith("allocate"):
        assert arguments[-1] > 0, "an empty allocation"
    elif name in ("write", "read"):
        offset, memory, _ = arguments
        assert (memory.ndim, memory.itemsize, memory.contiguous) == (1, 1, True), "not flat bytes"
        ranges = [(owner, offset, memory.nbytes)]
    elif name == "copy_from":
        offset, source, source_offset, nbytes, _ = arguments
        assert source is not owner or abs(offset - source_offset) >= nbytes, "the ranges overlap"
        ranges = [(owner, offset, nbytes), (source, source_offset, nbytes)]
    elif name == "fill":
        ranges = [arguments[:3]]
    for handle, offset, nbytes in ranges:
        assert 0 <= offset < offset + nbytes <= handle.nbytes, "empty or out of bounds"

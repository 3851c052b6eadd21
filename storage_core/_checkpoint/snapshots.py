"""A copy on the host of all that a save is to write, as it was at one moment."""

from __future__ import annotations

from storage_core._checkpoint.stores.base import Write
from storage_core._checkpoint.writing import File
from storage_core._copy import staging, streaming
from storage_core._copy.operations import copy_guarded
from storage_core._memory.view import StridedView, packed_view
from storage_core._placement.access import Access, guarded, while_reading
from storage_core._placement.allocating import allocate
from storage_core._placement.devices import host_context


class Snapshot:
    """Its memory is ordinary allocations, each small enough to spill under the host's limit."""

    def __init__(self, files: list[File]) -> None:
        self.files = [File(file.prefix, []) for file in files]
        access = Access(reads=tuple([view for file in files for view in file.body]), writes=())
        try:
            guarded(access, self._copy, files, bring_back=False)
        except BaseException:
            self.release()
            raise

    def _copy(self, files: list[File]) -> None:
        # A piece of 32 MiB is large enough for the cpu plugin to copy it past the caches.
        host, most = host_context(), 4 * staging.chunk_bytes()
        for file, copy in zip(files, self.files, strict=True):
            for piece in (piece for view in file.body for piece in view.pieces(most)):
                count = piece.nbytes // piece.itemsize
                allocation = allocate(host, piece.nbytes)
                target = packed_view(allocation, 0, count, piece.dtype, (count,), False)
                copy.body.append(target)
                guarded(Access((), (target,)), copy_guarded, target, piece, 0, bring_back=True)

    @staticmethod
    def send(view: StridedView, write: Write) -> None:
        while_reading(view, streaming.send, view, write)

    def release(self) -> None:
        for file in self.files:
            while file.body:
                file.body.pop().allocation.release()

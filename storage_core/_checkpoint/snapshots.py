"""A copy on the host of all that a save is to write, as it was at one moment."""

from __future__ import annotations

from contextlib import suppress

from storage_core._checkpoint.stores.base import Write
from storage_core._checkpoint.writing import File
from storage_core._copy import staging, streaming
from storage_core._copy.operations import copy_guarded
from storage_core._memory.view import StridedView, packed_view
from storage_core._placement.access import Access, guarded, while_reading
from storage_core._placement.allocating import allocate
from storage_core._placement.devices import host_context
from storage_core._placement.tiers import tiers
from storage_core.errors import OutOfMemoryError

_PIECE_CHUNKS = 4  # 32 MiB are enough for the cpu plugin to copy them past the caches.


def access_to(files: list[File], chunks: int = 0) -> Access:
    """Return one guard over all that is saved, so that the files hold the values of one moment.

    Nothing can be spilled under it, so first make room for staging and for `chunks` more buffers.
    """
    views = tuple([view for file in files for view in file.body])
    if tiers[host_context()].back_up and (
        chunks or not all(map(streaming.is_sent_in_place, views))
    ):
        with suppress(OutOfMemoryError):  # Less may do.
            staging.require_room((chunks + 2) * staging.chunk_bytes())
    return Access(reads=views, writes=())


class Snapshot:
    """Its memory is ordinary allocations, each small enough to spill under the host's limit."""

    def __init__(self, files: list[File]) -> None:
        self.files = [File(file.prefix, []) for file in files]
        try:
            guarded(access_to(files, _PIECE_CHUNKS), self._copy, files, bring_back=False)
        except BaseException:
            self.release()
            raise

    def _copy(self, files: list[File]) -> None:
        host, most = host_context(), _PIECE_CHUNKS * staging.chunk_bytes()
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

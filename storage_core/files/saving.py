"""`save`: checks every tensor, then writes them in bounded chunks from wherever they are."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import BinaryIO

from storage_core import dtypes, transfer
from storage_core.errors import InvalidArgumentError, StorageError, UnsupportedDTypeError
from storage_core.files import header, paths
from storage_core.files.atomic import replacing
from storage_core.files.text import is_text, printable, quoted
from storage_core.interop.sources import borrow, lets_go
from storage_core.memory import ordering, staging
from storage_core.memory.allocation import Span, allocate_pinned
from storage_core.memory.guards import Claim
from storage_core.memory.place import SLOT_BYTES
from storage_core.memory.region import Region


@lets_go
def save(
    path: paths.PathLike,
    tensors: Mapping[str, object],
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a safetensors file. If anything goes wrong, a file that was at `path` is untouched.

    Args:
        path: The file to write, in a folder that exists.
        tensors: Any data by name, on any device and with any strides.
        metadata: Strings to keep in the header.
    """
    location = paths.as_path(path)
    if os.fsdecode(path).endswith(os.sep):
        raise InvalidArgumentError(f"{printable(location)}/ is a folder. Add the file's name.")
    if paths.is_index(location):
        raise InvalidArgumentError(
            f"save writes one safetensors file, and {printable(location)} would be taken for an "
            "index. End the name with .safetensors."
        )
    if not isinstance(tensors, Mapping):
        raise InvalidArgumentError(
            f"tensors must be a dict of names and data, not a {type(tensors).__name__}."
        )
    if metadata is not None and not header.is_metadata(metadata):
        raise InvalidArgumentError(f"metadata must map strings to strings, not {quoted(metadata)}.")
    regions = {name: _region(name, data) for name, data in tensors.items()}
    entries = _lay_out(regions)
    prefix = header.encode((entries[name] for name in regions), metadata)
    with replacing(location) as file:
        file.write(prefix)
        for name, entry in entries.items():
            if entry.nbytes:
                # One guard over all the chunks keeps another thread from writing between two.
                Claim(None, regions[name].extent()).run(_write, file, regions[name])


def _region(name: str, data: object) -> Region:
    if not is_text(name):
        raise InvalidArgumentError(f"A tensor's name must be Unicode text, not {quoted(name)}.")
    if name == header.METADATA:
        raise InvalidArgumentError(f"The format reserves the name {name}. Rename that tensor.")
    try:
        region = borrow(data).region
        region.require_values()
        if dtypes.name_of(region.dtype) not in header.CODES:
            raise UnsupportedDTypeError(
                f"safetensors has no {region.dtype}. Convert it to complex64 or view it as float64."
            )
    except StorageError as error:
        error.args = (f"Tensor {quoted(name)} cannot be saved: {error}",)
        raise
    return region


def _lay_out(regions: dict[str, Region]) -> dict[str, header.Entry]:
    """Place the widest elements first, which aligns every tensor without a gap."""
    entries, start = {}, 0
    for name, region in sorted(regions.items(), key=lambda item: -item[1].dtype.itemsize):
        entries[name] = header.Entry(name, region.dtype, region.shape, start, region.nbytes)
        start += region.nbytes
    return entries


def _write(file: BinaryIO, region: Region) -> None:
    place, dtype = region.allocation.place, region.dtype
    for piece in region.pieces(SLOT_BYTES):
        if place.is_host and piece.is_contiguous:
            ordering.follow(None, piece.extent(), write=False)
            file.write(piece.extent().memory())
            continue
        # Not a staging slot, since the copy may need one of those itself.
        with allocate_pinned(place, staging.block_size(place, piece.nbytes)) as scratch:
            packed = Span(scratch, 0, piece.nbytes)
            transfer.assign(packed, dtype, piece)
            ordering.follow(None, packed, write=False)
            file.write(packed.memory())

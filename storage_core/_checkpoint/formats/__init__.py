"""What bytes mean. Each format is a module whose `parse` checks a header and returns its tensors.

A file is known by its first bytes, never by its name.
"""

from __future__ import annotations

from collections.abc import Callable

from storage_core._checkpoint.formats import gguf, npy, pytorch, safetensors, zips
from storage_core._checkpoint.formats.entries import Header
from storage_core._checkpoint.sources.base import Source
from storage_core.errors import FileFormatError


def parse(source: Source, sample: bytes) -> Header:
    """Read the header of a file that starts with `sample`."""
    parser = _parser_for(sample)
    return safetensors.parse(source, sample) if parser is None else parser(source)


def is_known(sample: bytes) -> bool:
    return safetensors.is_likely(sample) or _parser_for(sample) is not None


def _parser_for(sample: bytes) -> Callable[[Source], Header] | None:
    """Return the parser of a format that has a signature, which safetensors lacks."""
    if safetensors.is_likely(sample):  # Any bytes can be the length of its header.
        return None
    if sample.startswith(gguf.MAGIC):
        return gguf.parse
    if sample.startswith(npy.MAGIC):
        return npy.parse
    if sample.startswith(zips.MAGIC):
        return _parse_archive
    return pytorch.parse_legacy if pytorch.LEGACY.match(sample) else None


def _parse_archive(source: Source) -> Header:
    if source.name.endswith(".distcp"):
        raise FileFormatError(
            "this is one file of a torch.distributed.checkpoint folder. It holds pieces of "
            "tensors without their names, so it cannot be loaded by itself. Name its folder."
        )
    archive = zips.Archive(source)
    return pytorch.parse_archive(archive) if pytorch.is_in(archive) else npy.parse_archive(archive)

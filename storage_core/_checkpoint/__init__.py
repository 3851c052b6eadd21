"""Checkpoints, to and from any device.

A load is one pipeline. `sources` give byte ranges, and `formats` turn a header into checked
descriptions of tensors. `choosing` and `shards` find the files. `selecting` and `targets` apply the
caller's arguments, `loading` allocates, and `reading` moves the bytes in the chunks of `chunks`.
`scales` finds the scales of quantized weights, which `decoding` applies to each chunk.

A save goes the other way. `saving` flattens a tree, `writing` lays out its files, and `running`
sends them to one of the `stores`, at once or from a snapshot. `committing` changes a folder in one
step. `parts` has many writers share one commit, and `clearing` removes what the dead ones left.
"""

from storage_core._checkpoint.checkpoint import Checkpoint, TensorInfo, load
from storage_core._checkpoint.formats.unpickling import Opaque
from storage_core._checkpoint.parts import commit_parts, save_parts
from storage_core._checkpoint.saving import save
from storage_core._checkpoint.writing import Part

__all__ = [
    "Checkpoint",
    "Opaque",
    "Part",
    "TensorInfo",
    "commit_parts",
    "load",
    "save",
    "save_parts",
]

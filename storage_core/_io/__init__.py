"""Checkpoints in the safetensors format, to and from any device.

`header` and `checkpoint` check everything that a file claims before `loading` allocates for it.
`reading` then moves the bytes on the threads of `workers`. `saving` writes through `atomic`.
"""

from storage_core._io.loading import load
from storage_core._io.saving import save

__all__ = ["load", "save"]

"""Memory that several processes map at once, and what Dask needs to know about our objects.

`arenas` holds the memory, `range_locks` tells which of it is alive, `fd_passing` passes descriptors
between processes, `references` sends objects through `multiprocessing` as places in an arena, and
`copying` puts them there.
"""

from storage_core._base.fork import importing

# An unpickler imports this package by itself, often on the thread beside one that forks.
with importing():
    from storage_core._ipc.copying import to_shared

__all__ = ["to_shared"]

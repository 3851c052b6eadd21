"""`load`, and `Checkpoint`, which keeps the files open for any number of loads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Self

from storage_core._api.tensor import Tensor
from storage_core._base.device import DeviceLike
from storage_core._base.dtypes import DType, DTypeLike, NDArray
from storage_core._checkpoint.formats import tree_record
from storage_core._checkpoint.formats.entries import Leaf
from storage_core._checkpoint.formats.nesting import nest
from storage_core._checkpoint.loading import Load
from storage_core._checkpoint.shards import Shards
from storage_core._checkpoint.sources import Location
from storage_core._checkpoint.text import printable
from storage_core._interop.data import release_on_error
from storage_core.errors import InvalidArgumentError


@release_on_error
def load(
    path: Location,
    device: DeviceLike = "cpu",
    dtype: DTypeLike | None = None,
    *,
    names: Iterable[str] | None = None,
    mmap: bool = False,
    direct: bool | None = None,
    progress: Callable[[int, int], object] | None = None,
    slices: Mapping[str, Any] | None = None,
    into: Mapping[str, Any] | None = None,
    nested: bool = False,
    lazy: bool = False,
    variant: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Tensor] | Any:
    """Read a safetensors, GGUF, torch or NumPy checkpoint. A load that fails frees all it took.

    Args:
        path: A file, an index of shards or their folder: as a path, as `hf://org/repo`, or as any
            other URL. Or a seekable binary file.
        device: Where to. "meta" reads only the headers, and counts the memory that it would take.
        dtype: What to convert the floating tensors to, and to decode quantized ones to.
        names: The tensors to read. None means all or, with `into`, those that it names.
        mmap: Map local files instead of reading them, on cpu only. The tensors are read-only, and
            the files must not be changed in place while they live.
        direct: Whether to read local files past the page cache. None does so only for those that
            are not cached, and too large to stay cached beside the result.
        progress: Called on this thread with the bytes of tensor data read so far, and their total.
        slices: A basic index for each tensor of which only a part is wanted.
        into: Writable data for each tensor that is to land in memory which you already have.
        nested: Return the tree that was saved, with its plain values, in place of a flat dict.
        lazy: Read only the headers now, and each tensor when it is used. Until it is written, a
            limit that spills just drops it.
        variant: Which of a folder's checkpoints to take, such as "fp16".
        storage_options: For a URL, the settings of its client, such as headers or credentials.
    """
    request = Load(device, dtype, names, mmap, progress, slices, into, direct, lazy)
    with closing(Shards(path, variant, storage_options)) as shards:
        return nest(_saved_tree(shards) if nested else None, request.run(shards))


def _saved_tree(shards: Shards) -> Callable[[], Any] | None:
    def read(name: str) -> NDArray:
        return Load("cpu", None, [name], False, None, None, None).run(shards)[name].numpy()

    tree = shards.tree()
    return tree and (lambda: tree_record.with_long_values(tree(), read))


@dataclass(frozen=True)
class TensorInfo:
    """What a checkpoint's header says about one tensor.

    Attributes:
        shape: In elements, in C order.
        dtype: None if the tensor is encoded.
        nbytes: The size of its data, packed and not compressed.
        encoding: The format's name for an encoding, such as "Q4_K", or else None.
    """

    shape: tuple[int, ...]
    dtype: DType | None
    nbytes: int
    encoding: str | None = None


class Checkpoint(Mapping[str, TensorInfo]):
    """An open checkpoint: a mapping from each tensor's name to its `TensorInfo`.

    Opening it reads only the headers. The arguments are those of `load`.
    """

    def __init__(
        self,
        path: Location,
        *,
        variant: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._shards = shards = Shards(path, variant, storage_options)
        self._metadata: dict[str, Any] | None = None
        self._lock = threading.RLock()
        self._users, self._is_closed = 0, False
        try:
            # Where reading a header may mean fetching its file, that waits until it is wanted.
            if not shards.folder.downloads:
                shards.entries()
        except BaseException:
            shards.close()
            raise

    def __repr__(self) -> str:
        return f"<{'closed ' * self._is_closed}Checkpoint {printable(self._shards.name)}>"

    @property
    def format(self) -> str:
        """One of "safetensors", "gguf", "torch" and "numpy"."""
        return self._shards.first().format

    @property
    def metadata(self) -> dict[str, Any]:
        """The plain values that the file, or the first shard, holds beside its tensors."""
        if self._metadata is None:
            self._metadata = self._shards.first().metadata()
        return self._metadata

    def __getitem__(self, name: str) -> TensorInfo:
        if name not in self:
            raise KeyError(name)
        entry = self._shards.entry(name)
        encoding = None if entry.encoding is None else entry.encoding.name
        return TensorInfo(entry.shape, entry.dtype, entry.nbytes, encoding)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._shards.has(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shards.names())

    def __len__(self) -> int:
        return len(self._shards.names())

    @release_on_error
    def load(
        self,
        device: DeviceLike = "cpu",
        dtype: DTypeLike | None = None,
        *,
        names: Iterable[str] | None = None,
        mmap: bool = False,
        direct: bool | None = None,
        progress: Callable[[int, int], object] | None = None,
        slices: Mapping[str, Any] | None = None,
        into: Mapping[str, Any] | None = None,
        nested: bool = False,
        lazy: bool = False,
    ) -> dict[str, Tensor] | Any:
        """Read tensors, as `storage_core.load` does. Several threads may do so at once."""
        with self._in_use():
            request = Load(device, dtype, names, mmap, progress, slices, into, direct, lazy)
            return nest(_saved_tree(self._shards) if nested else None, request.run(self._shards))

    def _tree(self, *, reads_long_values: bool = True) -> Any:
        """Return the saved tree with a Leaf for each tensor, for `nesting.filled` to fill."""
        tree = _saved_tree(self._shards) if reads_long_values else self._shards.tree()
        return {name: Leaf(name) for name in self} if tree is None else tree()

    def close(self) -> None:
        """Close the files, once any running load has ended. Loaded tensors stay valid."""
        with self._lock:
            self._is_closed = True
            if not self._users:
                self._shards.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._lock:
            if self._is_closed:
                raise InvalidArgumentError(
                    f"The checkpoint {printable(self._shards.name)} is closed. Open it again."
                )
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._is_closed:
                    self.close()

from types import NotImplementedType
from typing import final

import numpy as np
import numpy.typing as npt
from typing_extensions import Buffer

DTYPES: frozenset[str]
MAX_THREADS: int

@final
class Block:
    @property
    def nbytes(self) -> int: ...
    @property
    def native(self) -> memoryview: ...
    @property
    def address(self) -> int: ...
    def write(self, offset: int, source: memoryview, stream: None) -> None: ...
    def read(self, offset: int, target: memoryview, stream: None) -> None: ...
    def copy_from(
        self, offset: int, source: Block, source_offset: int, nbytes: int, stream: None
    ) -> None: ...
    def free(self) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

def allocate(nbytes: int, /) -> Block: ...
def adopt(buffer: Buffer, nbytes: int) -> Block: ...
def view(handle: Block) -> memoryview: ...
def locate(handle: Block) -> tuple[None, int]: ...
def fill(target: Block, offset: int, nbytes: int, pattern: bytes, stream: None) -> None: ...
def convert(
    target: Block,
    offset: int,
    dtype: str,
    source: Block,
    source_offset: int,
    source_dtype: str,
    count: int,
    stream: None,
) -> NotImplementedType | None: ...
def copy_strided(
    target: Block,
    offset: int,
    strides: tuple[int, ...],
    source: Block,
    source_offset: int,
    source_strides: tuple[int, ...],
    itemsize: int,
    shape: tuple[int, ...],
    stream: None,
) -> None: ...
def copy_batch(
    target: Block,
    offsets: npt.NDArray[np.int64],
    source: Block,
    source_offsets: npt.NDArray[np.int64],
    nbytes: int,
    stream: None,
) -> None: ...
def decode_blocks(
    target: Buffer, dtype: str, source: Buffer, encoding: str
) -> NotImplementedType | None: ...
def decode_scaled(
    target: Buffer,
    dtype: str,
    source: Buffer,
    encoding: str,
    scales: Buffer,
    shape: tuple[int, int],
    block: tuple[int, int],
    origin: tuple[int, int],
) -> NotImplementedType | None: ...
def set_threads(count: int, /) -> None: ...
def kernel_sets() -> list[str]: ...
def use_kernels(name: str, /) -> None: ...

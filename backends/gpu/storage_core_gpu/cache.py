"""Keeps compiled kernels on disk. A cache that is broken or read-only only costs time."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

_DIGEST_BYTES = 32


def cached(key: tuple[object, ...], compile_: Callable[[], bytes]) -> bytes:
    """Return the image stored for `key`, which names all that it depends on, or compile it."""
    name = hashlib.sha256(repr(key).encode()).hexdigest()
    path = platformdirs.user_cache_path("storage-core") / "kernels" / name
    with suppress(OSError):
        stored = path.read_bytes()
        # A driver follows the offsets in an image unchecked, so a damaged one must not reach it.
        if stored[:_DIGEST_BYTES] == _digest(name, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    image = compile_()
    with suppress(OSError):
        _store(path, _digest(name, image) + image)
    return image


def _digest(name: str, image: bytes) -> bytes:
    return hashlib.sha256(name.encode() + image).digest()


def _store(path: Path, data: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        Path(folder, path.name).write_bytes(data)
        os.replace(Path(folder, path.name), path)

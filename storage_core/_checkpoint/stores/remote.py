"""A folder at any URL that fsspec can write. On S3, the parts of a file go up side by side."""

from __future__ import annotations

import os
import posixpath
import queue
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from storage_core._base.sizes import MIB
from storage_core._base.threads import start_thread
from storage_core._checkpoint.atomic import temporary_prefix
from storage_core._checkpoint.sources.base import as_os_error, without_secrets
from storage_core._checkpoint.stores.base import Store, Write

_PART_BYTES, _MOST_PARTS = 16 * MIB, 10_000
_BUFFERED_BYTES = 64 * MIB  # The client copies each part as it sends it.


class RemoteStore(Store):
    def __init__(self, system: Any, path: str, shown: str) -> None:
        self._system, self._path, self._shown = system, path, shown.rstrip("/")
        self.key = (type(system).__name__, path.rstrip("/"))

    def describe(self, name: str = "") -> str:
        return without_secrets(f"{self._shown}/{name}")

    @contextmanager
    def replace(self, name: str, size: int) -> Iterator[Write]:
        # Not every file system can drop a file that is half written, but each can move a whole one.
        self.abandon(name)
        temporary = f"{temporary_prefix(name)}{os.urandom(8).hex()}.tmp"
        try:
            with self.create(temporary, size) as write:
                yield write
            with self._errors(name):
                self._system.mv(self._at(temporary), self._at(name))
        except BaseException:
            with suppress(OSError):
                self.delete(temporary)
            raise

    @contextmanager
    def create(self, name: str, size: int, like: str | None = None) -> Iterator[Write]:
        def write(data: memoryview) -> None:
            with self._errors(name):
                file.write(bytes(data))

        with self._errors(name):
            file = self._system.open(self._at(name), "wb")
        try:
            yield write
        except BaseException:
            with suppress(Exception):
                file.close()
            raise
        with self._errors(name):
            file.close()

    def make(self) -> None:
        if not self._system.async_impl:  # Those are buckets, and would make a missing one.
            with self._errors():
                self._system.makedirs(self._path, exist_ok=True)

    def names(self) -> list[str]:
        with suppress(FileNotFoundError), self._errors():
            self._system.invalidate_cache()
            listed = self._system.ls(self._path, detail=False)
            return [posixpath.basename(path.rstrip("/")) for path in listed]
        return []

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError), self._errors(name):
            self._system.invalidate_cache()
            return bytes(self._system.cat_file(self._at(name)))
        return None

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self._errors(name):
            self._system.rm_file(self._at(name))

    def abandon(self, name: str) -> None:
        for other in self.names():
            if other.startswith(temporary_prefix(name)):
                self.delete(other)

    def _at(self, name: str) -> str:
        return posixpath.join(self._path, name)

    def _errors(self, name: str = "") -> AbstractContextManager[None]:
        return as_os_error(self.describe(name), verb="written")


class S3Store(RemoteStore):
    """An object appears in one step, when its upload is completed."""

    @contextmanager
    def replace(self, name: str, size: int) -> Iterator[Write]:
        if size > _PART_BYTES:
            self._abort_uploads(name, is_prefix=False)
        with self.create(name, size) as write:
            yield write

    @contextmanager
    def create(self, name: str, size: int, like: str | None = None) -> Iterator[Write]:
        try:
            if size <= _PART_BYTES:
                body = bytearray()
                yield body.extend
                self.call("put_object", name, Body=body)
                return
            upload = {"UploadId": self.call("create_multipart_upload", name)["UploadId"]}
            try:
                with _Parts(self, name, upload, size) as parts:
                    yield parts.write
                listing = {"Parts": sorted(parts.sent, key=lambda part: part["PartNumber"])}
                self.call("complete_multipart_upload", name, MultipartUpload=listing, **upload)
            except BaseException:
                with suppress(OSError):
                    self.call("abort_multipart_upload", name, **upload)
                raise
        finally:
            self._system.invalidate_cache()

    def abandon(self, name: str) -> None:
        self._abort_uploads(name, is_prefix=True)

    def call(self, method: str, name: str, **arguments: Any) -> Any:
        """Send one request about a file, with s3fs's settings and retries."""
        bucket, key, _ = self._system.split_path(self._at(name))
        arguments["Prefix" if method.startswith("list") else "Key"] = key
        with self._errors(name):
            return self._system.call_s3(method, Bucket=bucket, **arguments)

    def _abort_uploads(self, name: str, *, is_prefix: bool) -> None:
        with suppress(OSError):  # Those who may write need not have the right to list uploads.
            for upload in self.call("list_multipart_uploads", name).get("Uploads", ()):
                found = posixpath.basename(upload["Key"])
                if found == name or (is_prefix and found.startswith(name)):
                    self.call("abort_multipart_upload", found, UploadId=upload["UploadId"])


class _Parts:
    """Cuts a file into parts, which threads upload while the next one is filled."""

    def __init__(self, store: S3Store, name: str, upload: dict[str, str], size: int) -> None:
        self.sent: list[dict[str, Any]] = []
        self._store, self._name, self._upload, self._left = store, name, upload, size
        self._part_bytes = max(_PART_BYTES, -(-size // _MOST_PARTS))
        self._threads: list[threading.Thread] = []
        self._errors: list[BaseException] = []
        self._idle: queue.SimpleQueue[bytearray] = queue.SimpleQueue()
        self._unmade = max(_BUFFERED_BYTES // self._part_bytes, 1)
        self._buffer, self._filled = bytearray(), 0

    def __enter__(self) -> _Parts:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        for thread in self._threads:
            if thread.ident is not None:
                thread.join()
        if kind is None and self._errors:
            raise self._errors[0]

    def write(self, data: memoryview) -> None:
        while data:
            if not self._filled:
                self._buffer = self._next_buffer()
            taken = data[: len(self._buffer) - self._filled]
            memoryview(self._buffer)[self._filled : self._filled + len(taken)] = taken
            data, self._filled = data[len(taken) :], self._filled + len(taken)
            if self._filled == len(self._buffer):
                self._filled = 0
                self._start(self._buffer, len(self._threads) + 1)

    def _next_buffer(self) -> bytearray:
        size = min(self._part_bytes, self._left)
        self._left -= size
        self._unmade -= 1
        buffer = self._idle.get() if self._unmade < 0 else bytearray(size)
        if self._errors:
            raise self._errors[0]
        return buffer if len(buffer) == size else bytearray(size)

    def _start(self, body: bytearray, number: int) -> None:
        thread = threading.Thread(target=self._send, args=(body, number), name="storage-core-save")
        self._threads.append(thread)
        try:
            start_thread(thread)
        except RuntimeError:  # No more threads are to be had.
            self._send(body, number)

    def _send(self, body: bytearray, number: int) -> None:
        try:
            reply = self._store.call(
                "upload_part", self._name, PartNumber=number, Body=body, **self._upload
            )
            self.sent.append({"PartNumber": number, "ETag": reply["ETag"]})
        except BaseException as error:
            self._errors.append(error)
        finally:
            self._idle.put(body)

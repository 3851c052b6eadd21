"""Load a checkpoint, and print its tensors, their memory and the speed."""

from __future__ import annotations

import argparse
import io
import sys
import time

from storage_core._api.stats import memory_stats
from storage_core._api.tensor import Tensor
from storage_core._base import dtypes
from storage_core._base.device import Device
from storage_core._base.sizes import format_bytes
from storage_core._checkpoint import Checkpoint
from storage_core._checkpoint.fp4 import stored_name
from storage_core._checkpoint.text import printable, quoted
from storage_core._checkpoint.verification import differences
from storage_core.errors import InvalidArgumentError, StorageError

_WIDEST_NAME = 72
_BAR_CELLS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        metavar="PATH",
        help="a checkpoint, an index of shards or their folder: a path, hf://org/repo or a URL",
    )
    parser.add_argument(
        "--device", default="cpu", metavar="D", help="where to (default: cpu); meta is a dry run"
    )
    parser.add_argument(
        "--dtype", metavar="T", help="convert the floating tensors, and decode quantized ones"
    )
    parser.add_argument("--variant", metavar="V", help="which of a folder's files, such as fp16")
    parser.add_argument(
        "--verify", action="store_true", help="read everything back and compare it with the file"
    )


def run(arguments: argparse.Namespace) -> int:
    device = Device(arguments.device)
    if device.kind == "meta" and arguments.verify:
        raise InvalidArgumentError("A dry run on meta has no values to verify. Name a real device.")
    # These are checked first, since opening a checkpoint may download it.
    memory_stats(device)
    if arguments.dtype is not None:
        dtypes.resolve(arguments.dtype)
    with Checkpoint(arguments.path, variant=arguments.variant) as file:
        _load(file, device, arguments)
    return 0


def _load(file: Checkpoint, device: Device, arguments: argparse.Namespace) -> None:
    before = memory_stats(device).allocated_bytes
    with _Meter() as meter:
        tensors = file.load(device, arguments.dtype, progress=meter.update)
    memory = memory_stats(device).allocated_bytes - before
    _print_table(file, tensors)
    count = "1 tensor" if len(tensors) == 1 else f"{len(tensors)} tensors"
    size = f"{format_bytes(memory)} ({memory} bytes)"
    found = f"Format: {file.format}."
    if device.kind == "meta":
        print(f"Dry run: {count} would take {size}. {found}")
    else:
        speed = meter.done / meter.seconds / 1e9
        timing = f"Read in {meter.seconds:.3f} s, {speed:.2f} GB/s."
        print(f"{count} in {size} on {device}. {found} {timing}")
    if arguments.verify:
        print(end="", flush=True)
        if wrong := list(differences(file, tensors)):
            raise StorageError(
                f"Verification failed: {len(wrong)} of {count} differ from the file: "
                f"{quoted(wrong)}. Test the device with `storage-core check {device}`."
            )
        print("Verified: every tensor matches the file.")


def _print_table(file: Checkpoint, tensors: dict[str, Tensor]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    names = [printable(name) for name in tensors]
    width = min(max(map(len, names), default=0), _WIDEST_NAME)
    for shown, (name, tensor) in zip(names, tensors.items(), strict=True):
        size, info = format_bytes(tensor.storage.nbytes), file[stored_name(file._shards, name)]
        row = f"{shown:<{width}}  {tensor.dtype.name:<15} {size:>10}  {list(tensor.shape)}"
        print(row if info.encoding is None else f"{row}  from {info.encoding} {list(info.shape)}")


class _Meter:
    """Times a load from its first report, and draws a bar if standard error is a terminal."""

    def __init__(self) -> None:
        self.done = 0
        self.seconds = 0.0
        self._began: float | None = None
        self._drawn = ""

    def __enter__(self) -> _Meter:
        return self

    def update(self, done: int, total: int) -> None:
        self._began = self._began or time.perf_counter()
        self.done = done
        if total and sys.stderr.isatty():
            bar = "#" * (_BAR_CELLS * done // total)
            self._draw(f"[{bar:<{_BAR_CELLS}}] {100 * done // total:3}% of {format_bytes(total)}")

    def __exit__(self, *exception: object) -> None:
        if self._began is not None:
            self.seconds = time.perf_counter() - self._began
        if self._drawn:
            self._draw(f"{' ' * len(self._drawn)}\r")

    def _draw(self, line: str) -> None:
        if line != self._drawn:
            self._drawn = line
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

"""Load a checkpoint, and print its tensors, their memory and the speed."""

from __future__ import annotations

import argparse

from storage_core._api.stats import memory_stats
from storage_core._api.tensor import Tensor
from storage_core._base import dtypes
from storage_core._base.device import Device
from storage_core._base.sizes import format_bytes
from storage_core._checkpoint import Checkpoint
from storage_core._checkpoint.fp4 import stored_name
from storage_core._checkpoint.text import printable, quoted
from storage_core._checkpoint.verification import differences
from storage_core._cli.meter import Meter, counted
from storage_core.errors import InvalidArgumentError, StorageError

_WIDEST_NAME = 72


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
    with Meter() as meter:
        tensors = file.load(device, arguments.dtype, progress=meter.update)
    memory = memory_stats(device).allocated_bytes - before
    _print_table(file, tensors)
    count = counted(len(tensors))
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
    names = [printable(name) for name in tensors]
    width = min(max(map(len, names), default=0), _WIDEST_NAME)
    for shown, (name, tensor) in zip(names, tensors.items(), strict=True):
        size, info = format_bytes(tensor.storage.nbytes), file[stored_name(file._shards, name)]
        row = f"{shown:<{width}}  {tensor.dtype.name:<15} {size:>10}  {list(tensor.shape)}"
        print(row if info.encoding is None else f"{row}  from {info.encoding} {list(info.shape)}")

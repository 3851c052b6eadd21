"""The `storage-core` command. Each subcommand is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence

from importlib_metadata import version

from storage_core._cli import check, convert, devices, diff, load, new_backend
from storage_core.errors import StorageError

_COMMANDS = {
    "devices": devices,
    "load": load,
    "convert": convert,
    "diff": diff,
    "check": check,
    "new-backend": new_backend,
}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. An error is one line, with no traceback."""
    parser = argparse.ArgumentParser(
        prog="storage-core", description="Inspect devices, handle checkpoints and write backends."
    )
    parser.add_argument("--version", action="version", version=version("storage-core"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    arguments = parser.parse_args(argv)
    command = _COMMANDS[arguments.command]
    failure: int = getattr(command, "ERROR_STATUS", 1)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = command.run(arguments)
        print(end="", flush=True)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return failure
    except (StorageError, OSError) as error:
        print(f"storage-core: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return failure
    except KeyboardInterrupt:
        print("storage-core: interrupted", file=sys.stderr)
        return _INTERRUPTED
    return status

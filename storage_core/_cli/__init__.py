"""The `storage-core` command. Each subcommand is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from importlib_metadata import version

from storage_core._cli import check, devices, load, new_backend
from storage_core.errors import StorageError

_COMMANDS = {"devices": devices, "load": load, "check": check, "new-backend": new_backend}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. An error is one line, with no traceback."""
    parser = argparse.ArgumentParser(
        prog="storage-core", description="Inspect devices, load checkpoints and write backends."
    )
    parser.add_argument("--version", action="version", version=version("storage-core"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    arguments = parser.parse_args(argv)
    try:
        status: int = _COMMANDS[arguments.command].run(arguments)
        print(end="", flush=True)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (StorageError, OSError) as error:
        print(f"storage-core: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("storage-core: interrupted", file=sys.stderr)
        return _INTERRUPTED
    return status

"""Runs the command line as `python -m storage_core`."""

from storage_core._cli import main

if __name__ == "__main__":
    raise SystemExit(main())

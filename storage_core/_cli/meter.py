"""What the commands show while they work, and when they are done."""

from __future__ import annotations

import sys
import time

from storage_core._base.sizes import format_bytes

_BAR_CELLS = 30


def counted(tensors: int) -> str:
    return "1 tensor" if tensors == 1 else f"{tensors} tensors"


class Meter:
    """Times work from its first report, and draws a bar if standard error is a terminal."""

    def __init__(self) -> None:
        self.done = 0
        self.seconds = 0.0
        self._began: float | None = None
        self._drawn = ""

    def __enter__(self) -> Meter:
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

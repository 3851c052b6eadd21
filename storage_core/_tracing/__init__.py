"""Finds what holds the memory: `recording` watches, `report` and `timeline` present.

Outside a trace nothing here is called, or even imported.
"""

from storage_core._tracing.recording import Trace, trace

__all__ = ["Trace", "trace"]

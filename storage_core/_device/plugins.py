"""Lists the installed plugins without importing any."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from storage_core._base.fork import importing
from storage_core._device.extras import how_to_install
from storage_core.errors import DeviceUnavailableError

GROUP = "storage_core.backends"

# The kinds that have an extra of the same name, and what else to know about it.
_EXTRAS = {
    "cuda": " For CUDA 13, the extra is cuda13.",
    "opencl": " The extra pocl also brings a driver.",
    "rocm": "",
    "sycl": "",
    "wgpu": "",
}


@dataclass(frozen=True)
class Plugin:
    """One claim to a kind. Both members are slow, so they are called only when needed."""

    load: Callable[[], object]
    distribution: Callable[[], str]


# Classes named on the command line, which take the place of whatever is installed for their kinds.
named: dict[str, list[Plugin]] = {}


def installed() -> dict[str, list[Plugin]]:
    """Map each kind to the plugins that claim it, in the order of `sys.path`."""
    claims: dict[str, list[Plugin]] = {}
    with importing():
        for kind, plugin in _entry_points():
            claims.setdefault(kind, []).append(plugin)
    return claims | named


def _entry_points() -> Iterator[tuple[str, Plugin]]:
    import importlib_metadata

    def name_of(distribution: Any) -> Callable[[], str]:
        def name() -> str:
            try:
                return str(distribution.name)
            except Exception:
                return f"a distribution with no name in {distribution.locate_file('')}"

        return name

    # `entry_points()` would fail as a whole on one stranger's malformed file.
    for distribution in importlib_metadata.distributions():
        try:
            if GROUP not in (distribution.read_text("entry_points.txt") or ""):
                continue
            entries = distribution.entry_points.select(group=GROUP)
        except Exception:
            continue
        for entry in entries:
            yield entry.name.lower(), Plugin(entry.load, name_of(distribution))


def choose(kind: str, claims: dict[str, list[Plugin]]) -> Plugin:
    """Return the one plugin for a kind, or raise an error that says what to install or remove."""
    plugins = claims.get(kind)
    if not plugins:
        raise DeviceUnavailableError(_explain_missing(kind, sorted({"cpu", "meta", *claims})))
    if len(plugins) > 1:
        # One distribution can be visible in several folders, and the first then hides the rest.
        names = {re.sub(r"[-_.]+", "-", plugin.distribution()).lower() for plugin in plugins}
        if len(names) > 1:
            rivals = " and ".join(sorted({plugin.distribution() for plugin in plugins}))
            raise DeviceUnavailableError(
                f"The kind {kind!r} is claimed by {rivals}. Uninstall all but one."
            )
    return plugins[0]


def _explain_missing(kind: str, kinds: list[str]) -> str:
    import difflib

    if kind in _EXTRAS:
        return (
            f"The {kind} plugin is not installed. It is the extra storage-core[{kind}], "
            f"which is not on PyPI.{_EXTRAS[kind]} {how_to_install(kind)}"
        )
    nearest = difflib.get_close_matches(kind, {*kinds, *_EXTRAS, "xpu"} - {kind}, n=1)
    if kind == "gpu":
        nearest = ["cuda"]
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"There is no device kind {kind!r}.{hint} The installed kinds are {', '.join(kinds)}."

"""Words the command that adds an extra to this installation.

The project is on no index, so the command names the folder or the repository that it came from.
"""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from urllib.parse import urlsplit

from storage_core._base.fork import importing


def how_to_install(extra: str) -> str:
    """Return an instruction that ends with the command."""
    with importing():
        from urllib.request import url2pathname

        import importlib_metadata

    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    install = f"{python} -m pip install"
    # Installers record the origin in direct_url.json, unless they were asked for a name.
    with suppress(importlib_metadata.PackageNotFoundError, KeyError, OSError, ValueError):
        core = importlib_metadata.distribution("storage-core")
        if (core.read_text("INSTALLER") or "").strip() == "uv":
            install = f"uv pip install --python {python}"  # Its environments have no pip.
        origin = json.loads(core.read_text("direct_url.json") or "{}")
        if vcs := origin.get("vcs_info"):
            url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
            return f'Run: {install} "storage-core[{extra}] @ {url}"'
        folder = url2pathname(urlsplit(origin["url"]).path)
        if os.path.isdir(folder):
            editable = "-e " if origin["dir_info"].get("editable") else ""
            return f'Run: {install} {editable}"{folder}[{extra}]"'
    return f'In a checkout of the project, run: {install} ".[{extra}]"'

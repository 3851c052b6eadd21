"""S3 objects. s3fs finds the credentials and signs a URL, which is then read as any other is.

Its own reads all pass through one event loop, and hand over each reply as new bytes.
"""

from __future__ import annotations

import os
import time
from typing import Any

from storage_core._checkpoint.sources import web, web_options
from storage_core._checkpoint.sources.base import MOST_REQUESTS, inherited

# Credentials are renewed some minutes before they expire, and a signature expires with them.
_SIGNATURE_SECONDS = 60
# With any other setting, such as a proxy or a key for decryption, a URL may not say it all.
_PLAIN_SETTINGS = {
    *("endpoint_url", "region_name", "use_ssl", "signature_version", "s3", "max_pool_connections"),
    *("aws_access_key_id", "aws_secret_access_key", "aws_session_token", "retries"),
    *("connect_timeout", "read_timeout"),
}


def is_s3fs(system: Any) -> bool:
    return type(system).__module__ == "s3fs.core"


def widened(system: Any) -> Any:
    """Return the file system with enough connections, and the signature that all regions take."""
    settings = {"signature_version": "s3v4", "max_pool_connections": MOST_REQUESTS}
    options = system.storage_options | {"config_kwargs": settings | system.config_kwargs}
    return type(system)(*system.storage_args, **options)


def server_for(system: Any) -> web.Server | None:
    """Return what reads the signed URLs, if they can stand in for the file system's requests."""
    settings = system.client_kwargs | system.config_kwargs
    if settings.keys() - _PLAIN_SETTINGS or system.s3_additional_kwargs or system.req_kw:
        return None
    timeout = settings.get("read_timeout", system.read_timeout)
    return web.Server(web_options.parse({"timeout": timeout}, "s3"))


class SignedFile(web.WebFile):
    is_atomic = True

    def __init__(self, server: web.Server, system: Any, path: str, name: str) -> None:
        self._system, self._path, self._process = system, path, os.getpid()
        self._renewal = 0.0
        super().__init__(server, "", name)

    def address(self) -> str:
        if os.getpid() != self._process:
            raise inherited(self.name)
        # The monotonic clock may stand still while the machine sleeps.
        if (now := time.time()) >= self._renewal:
            self._url, self._renewal = self._system.url(self._path), now + _SIGNATURE_SECONDS
        return self._url

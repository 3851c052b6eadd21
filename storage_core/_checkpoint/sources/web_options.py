"""The `storage_options` of HTTP, under the names that fsspec and aiohttp give them."""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from storage_core._checkpoint.text import quoted
from storage_core.errors import InvalidArgumentError

_STALL_SECONDS = 15.0
_KNOWN = (
    *("headers", "auth", "cookies", "params", "allow_redirects", "timeout", "ssl", "verify_ssl"),
    *("proxy", "proxy_auth", "proxy_headers", "trust_env"),
)
# These tune fsspec's caches and look-ups, and change no byte.
_WITHOUT_EFFECT = (
    *("block_size", "cache_type", "cache_options", "encoded", "simple_links", "same_scheme"),
    *("size_policy", "skip_instance_cache", "use_listings_cache", "listings_expiry_time"),
    *("max_paths", "requote_redirect_url", "auto_decompress", "raise_for_status"),
)
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+\n[\t -~\x80-\xff]*", re.ASCII)


class WebOptions(NamedTuple):
    headers: dict[str, str]
    params: Any
    follows_redirects: bool
    timeout: float
    ssl: Any
    proxy: str | None
    proxy_headers: dict[str, str]
    trusts_environment: bool


def parse(options: dict[str, Any], scheme: str) -> WebOptions:
    try:
        options |= options.pop(scheme, {})
        session = dict(options.pop("client_kwargs", None) or {})
        headers = dict(session.get("headers") or {}) | dict(options.get("headers") or {})
        given = {key: value for key, value in (session | options).items() if value is not None}
        if cookies := dict(given.get("cookies", {})):
            headers["Cookie"] = "; ".join(f"{name}={value}" for name, value in cookies.items())
        if "auth" in given:
            headers["Authorization"] = basic_auth(*given["auth"])
        proxy_headers = dict(given.get("proxy_headers", {}))
        if "proxy_auth" in given:
            proxy_headers["Proxy-Authorization"] = basic_auth(*given["proxy_auth"])
        timeout = given.get("timeout", _STALL_SECONDS)
        if hasattr(timeout, "sock_read"):  # An aiohttp.ClientTimeout.
            timeout = timeout.sock_read or timeout.total or _STALL_SECONDS
        timeout = float(timeout)
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            "In storage_options, headers, cookies and client_kwargs are dicts, auth is a pair of "
            "user and password, and timeout is a number of seconds."
        ) from None
    if unknown := [key for key in given if key not in _KNOWN + _WITHOUT_EFFECT]:
        raise InvalidArgumentError(
            f"The storage_options of HTTP are {', '.join(_KNOWN)}, not {quoted(unknown)}."
        )
    if not timeout > 0:
        raise InvalidArgumentError(
            f"The timeout in storage_options must be above 0, not {timeout}."
        )
    return WebOptions(
        headers=_checked(headers),
        params=given.get("params"),
        follows_redirects=bool(given.get("allow_redirects", True)),
        timeout=min(timeout, 86400),
        ssl=given.get("ssl", given.get("verify_ssl")),
        proxy=str(given.get("proxy", "")) or None,
        proxy_headers=_checked(proxy_headers),
        trusts_environment=bool(given.get("trust_env", True)),
    )


def basic_auth(user: str, password: str = "", encoding: str = "utf-8") -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode(encoding)).decode()


def _checked(headers: Mapping[Any, Any]) -> dict[str, str]:
    for name, value in headers.items():
        if not _HEADER.fullmatch(f"{name}\n{value}"):
            raise InvalidArgumentError(
                f"The header {quoted(name)} holds a character that HTTP does not allow there, "
                "such as the end of a line."
            )
    return {str(name): str(value) for name, value in headers.items()}

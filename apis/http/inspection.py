"""Whether a client may see inside prompts: `server.inspect`."""

import ipaddress
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from litestar.connection import ASGIConnection


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


def may_inspect(connection: ASGIConnection[Any, Any, Any, Any]) -> bool:
    setting = connection.app.state.settings.inspect
    if setting == "auto":  # Another name means a proxy, or a foreign page whose DNS points here.
        with suppress(ValueError):
            setting = is_loopback(urlsplit(f"//{connection.headers.get('host')}").hostname)
        setting = setting is True and "x-forwarded-for" not in connection.headers
    return bool(setting)

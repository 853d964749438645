"""Fetching a URL without letting a client reach what the operator has not listed."""

import asyncio
import ipaddress
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address

import httpx

from tokenlane.processors.media.errors import BadMedia

_MOST_REDIRECTS = 5
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class AddressPolicy:
    """Entries are host names, `*.domain`, `*`, addresses or networks."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._names = [entry.lower().rstrip(".") for entry in entries]
        self._networks = []
        for entry in (*self._names, *(("127.0.0.1", "::1") if "localhost" in self._names else ())):
            with suppress(ValueError):
                self._networks.append(ipaddress.ip_network(entry.strip("[]"), strict=False))

    def allows_host(self, host: str) -> bool:
        host = host.lower().rstrip(".")
        with suppress(ValueError):
            if self._lists(ipaddress.ip_address(host)):
                return True
        return any(
            name in ("*", host) or (name[:2] == "*." and host.endswith(name[1:]))
            for name in self._names
        )

    def allows_address(self, text: str) -> bool:
        """A listed name does not vouch for a private address: its DNS may be anyone's."""
        address = ipaddress.ip_address(text)
        if isinstance(address, IPv6Address):
            embedded = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
            address = address.ipv4_mapped or address.sixtofour or embedded or address
        is_public = address.is_global and not (address.is_multicast or address.is_reserved)
        return self._lists(address) or (is_public and not getattr(address, "is_site_local", False))

    def _lists(self, address: IPv4Address | IPv6Address) -> bool:
        return any(address in network for network in self._networks)


def fetch(url: str, policy: AddressPolicy, max_bytes: int, seconds: float) -> bytes:
    """Blocks. A client's own timeouts are per read, so a slow drip would never meet them."""
    try:
        following = asyncio.wait_for(_follow(httpx.URL(url), policy, max_bytes), seconds)
        # An async processor's `count_tokens` gets here on a thread that already runs a loop.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, following).result()
    except TimeoutError:
        raise BadMedia(f"it was not fetched within {seconds:g} seconds (`fetch_seconds`)") from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, OverflowError) as error:
        raise BadMedia(f"it cannot be fetched ({type(error).__name__})") from None


async def _follow(url: httpx.URL, policy: AddressPolicy, max_bytes: int) -> bytes:
    for _ in range(_MOST_REDIRECTS + 1):
        address = await _checked_address(url, policy)
        # A client for each hop, or one host's TLS connection could serve another at that address.
        async with (
            httpx.AsyncClient(trust_env=False, timeout=None) as client,
            client.stream(
                "GET",
                url.copy_with(host=address),  # not the name, which may resolve differently now
                headers={
                    "Host": url.netloc.decode(),
                    "Accept-Encoding": "identity",
                    "User-Agent": "tokenlane",
                },
                extensions={"sni_hostname": url.raw_host.decode()},
            ) as response,
        ):
            if response.has_redirect_location:
                url = url.join(response.headers["location"])
                continue
            if response.status_code != 200:
                raise BadMedia(f"its server answered {response.status_code}")
            data = bytearray()
            async for chunk in response.aiter_raw():
                data += chunk
                if len(data) > max_bytes:
                    break
            return bytes(data)
    raise BadMedia(f"it redirects more than {_MOST_REDIRECTS} times")


async def _checked_address(url: httpx.URL, policy: AddressPolicy) -> str:
    if url.scheme not in ("http", "https") or not policy.allows_host(url.host):
        raise BadMedia(
            f"the host `{url.host:.100}` is not in this server's `allowed_media_domains`"
        )
    found = await asyncio.get_running_loop().getaddrinfo(
        url.raw_host.decode(), None, type=socket.SOCK_STREAM
    )
    addresses = [
        str(entry[4][0]) for entry in sorted(found, key=lambda entry: entry[0])
    ]  # IPv4 first
    if allowed := list(filter(policy.allows_address, addresses)):
        return allowed[0]
    raise BadMedia("its address is private, and not in this server's `allowed_media_domains`")

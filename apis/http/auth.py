"""API keys: finding them in headers, and telling whose they are."""

import base64
import hmac
from collections.abc import Iterable, Sequence
from contextlib import suppress

from tokenlane.apis.http.dialect import Headers
from tokenlane.apis.http.settings import NamedKey


class ApiKeys:
    """Knows each key by its owner: a keyed hash, which can be stored without giving it away."""

    def __init__(self, keys: Sequence[str | NamedKey], secret: bytes) -> None:
        self._secret = secret
        self.owners = [self._hash((x if isinstance(x, str) else x.key).encode()) for x in keys]
        pairs = zip(self.owners, keys, strict=True)
        self.names = {owner: key.name for owner, key in pairs if isinstance(key, NamedKey)}

    def owner(self, offered: Iterable[bytes]) -> str | None:
        """Empty if no keys are set. None if the request offers none of them."""
        if not self.owners:
            return ""
        for given in map(self._hash, offered):
            # Against all, and on hashes of one length, so that the time tells nothing.
            if sum(hmac.compare_digest(given, owner) for owner in self.owners):
                return given
        return None

    def _hash(self, key: bytes) -> str:
        return hmac.digest(self._secret, b"owner:" + key, "sha256")[:16].hex()


def authorization_keys(method: str | None, headers: Headers) -> list[bytes]:
    """A bearer token, or the password of Basic authentication."""
    scheme, _, value = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        return [value.strip()]
    # A browser sends a password by itself once it has it, so other sites' pages must not profit.
    # Any page may open a socket, and its handshake need not say where it is from.
    own_page = method == "GET" or headers.get(b"sec-fetch-site", b"same-origin") == b"same-origin"
    if scheme.lower() == b"basic" and method and own_page:
        with suppress(ValueError):
            return [base64.b64decode(value).partition(b":")[2]]
    return []

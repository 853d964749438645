"""Who may call: API keys, and the origins of web pages."""

import base64
import hmac
from collections.abc import Mapping, Sequence
from contextlib import suppress

Headers = Mapping[bytes, bytes]
HeaderList = list[tuple[bytes, bytes]]


class Keys:
    def __init__(self, keys: Sequence[str], secret: bytes) -> None:
        """Owners are stored, so they are keyed hashes, which give nothing to guess against."""
        self._secret = secret
        self._owners = [self._hash(key.encode()) for key in keys]

    def owner(self, method: str, headers: Headers) -> str | None:
        """Empty if no keys are set. None if the request has none of them."""
        if not self._owners:
            return ""
        for given in map(self._hash, _offered(method, headers)):
            # Against all, and on hashes of one length, so that the time tells nothing.
            if sum(hmac.compare_digest(given, owner) for owner in self._owners):
                return given
        return None

    def _hash(self, key: bytes) -> str:
        return hmac.digest(self._secret, b"owner:" + key, "sha256")[:16].hex()


def _offered(method: str, headers: Headers) -> list[bytes]:
    keys = [headers[name] for name in (b"x-api-key", b"api-key") if name in headers]
    scheme, _, value = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        keys.append(value.strip())
    # A browser sends this by itself once it has it, so other sites' pages must not profit.
    own_page = method == "GET" or headers.get(b"sec-fetch-site", b"same-origin") == b"same-origin"
    if scheme.lower() == b"basic" and own_page:
        with suppress(ValueError):
            keys.append(base64.b64decode(value).partition(b":")[2])
    return keys


def cors_headers(origins: Sequence[str], headers: Headers, *, preflight: bool) -> HeaderList:
    if not origins:
        return []
    origin, answer = headers.get(b"origin"), [(b"vary", b"origin")]
    if origin is None or not {"*", origin.decode("latin-1")} & {x.rstrip("/") for x in origins}:
        return answer
    answer.append((b"access-control-allow-origin", b"*" if "*" in origins else origin))
    if not preflight:
        return [*answer, (b"access-control-expose-headers", b"x-request-id, retry-after")]
    return [
        *answer,
        (b"access-control-allow-methods", b"GET, POST, DELETE"),
        (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"*")),
        (b"access-control-max-age", b"600"),
    ]

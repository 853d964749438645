"""Which other sites' pages may call."""

from collections.abc import Sequence

from tokenlane.apis.http.dialect import HeaderList, Headers


def cors_headers(
    origins: Sequence[str], headers: Headers, exposed: Sequence[bytes], *, preflight: bool
) -> HeaderList:
    if not origins:
        return []
    origin, answer = headers.get(b"origin"), [(b"vary", b"origin")]
    if origin is None or not _is_listed(origin, origins):
        return answer
    answer.append((b"access-control-allow-origin", b"*" if "*" in origins else origin))
    if not preflight:
        return [*answer, (b"access-control-expose-headers", b", ".join([*exposed, b"retry-after"]))]
    return [
        *answer,
        (b"access-control-allow-methods", b"GET, POST, DELETE"),
        (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"*")),
        (b"access-control-max-age", b"600"),
    ]


def may_open_socket(origins: Sequence[str], headers: Headers) -> bool:
    """Browsers apply no CORS to sockets, and leave it to the server. Other clients name no page."""
    origin = headers.get(b"origin")
    if origin is None or _is_listed(origin, origins):
        return True
    _, has_host, host = origin.lower().partition(b"://")
    return bool(has_host) and host == headers.get(b"host", b"").lower()


def _is_listed(origin: bytes, origins: Sequence[str]) -> bool:
    return bool({"*", origin.decode("latin-1")} & {x.rstrip("/") for x in origins})

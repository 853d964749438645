"""Which other sites' pages may call."""

from collections.abc import Sequence

from tokenlane.apis.http.dialect import HeaderList, Headers


def cors_headers(
    origins: Sequence[str], headers: Headers, exposed: Sequence[bytes], *, preflight: bool
) -> HeaderList:
    if not origins:
        return []
    origin, answer = headers.get(b"origin"), [(b"vary", b"origin")]
    if origin is None or not {"*", origin.decode("latin-1")} & {x.rstrip("/") for x in origins}:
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

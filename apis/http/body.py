"""Reading a JSON body into a wire type, with errors that name the field."""

import re
from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar

import msgspec
from litestar import Request
from litestar.exceptions import InternalServerException

from tokenlane.apis.http.context import context_of
from tokenlane.apis.http.limits import too_large
from tokenlane.apis.http.surrogates import decode_json
from tokenlane.pipeline.errors import RequestError

T = TypeVar("T")
HttpRequest = Request[Any, Any, Any]

_UNENCODED = ("", "identity", "utf-8", "utf8")  # Some clients name their charset there.
COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd")  # gzip and zstd
_PLACE = re.compile(r"(.*) - at `(?:key` in `)?\$(.*)`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")


async def read_json(request: HttpRequest) -> dict[str, Any]:
    """The top-level fields, within the limits on a body's size and depth."""
    context = context_of(request)
    limits = context.limits
    refusal = too_large("The request body", most := limits.body_bytes(), "body_size")
    body = b"".join([chunk async for chunk in body_chunks(request, most, refusal)])
    context.body_bytes, context.body = len(body), body if context.detailed else b""
    context.expect_values(await context.read(limits.check_json, body))
    fields = await context.read(parse_fields, body)
    limits.check("fields", len(fields), None)
    return fields


async def body_chunks(
    request: HttpRequest, most: int, refusal: RequestError
) -> AsyncIterator[bytes]:
    """Raises `refusal` as soon as it is plain that there are more bytes than that."""
    codings = ",".join(request.headers.getall("content-encoding", [])).lower().split(",")
    if coding := next((x for x in map(str.strip, codings) if x not in _UNENCODED), None):
        raise _encoded(f"has `Content-Encoding: {coding:.40}`")
    if (request.content_length or 0) > most:
        raise refusal
    size = 0
    try:
        async for chunk in request.stream():
            if (size := size + len(chunk)) > most:
                raise refusal
            yield chunk
    except InternalServerException:  # Litestar's word for a client that hung up.
        failure = context_of(request).failure
        raise failure or RequestError("The request body is incomplete.") from None


def _encoded(how: str) -> RequestError:
    message = f"The request body {how}, which is not supported. Send it uncompressed."
    return RequestError(message, code="unsupported_content_encoding", status=415)


def parse_fields(body: bytes) -> dict[str, Any]:
    """The top-level fields. As clients mean them: null is absent, and 16.0 is 16."""
    if body.startswith(COMPRESSED):
        raise _encoded("is compressed")
    try:
        fields = decode_json(body.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"The request body is not valid JSON: {error}.") from None
    except RecursionError:
        raise RequestError("The request body is nested too deeply.") from None
    if not isinstance(fields, dict):
        raise RequestError("The request body must be a JSON object.")
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in fields.items()
        if value is not None
    }


def convert(value: Any, wire_type: type[T], at: str = "", *, strict: bool = True) -> T:
    """`at` is the place of `value` in the body."""
    try:
        return msgspec.convert(value, wire_type, strict=strict)
    except msgspec.ValidationError as error:
        placed = _PLACE.fullmatch(str(error))
        cause, path = placed.groups() if placed else (str(error), "")
        if missing := _MISSING.fullmatch(cause):
            param = f"{at}{path}.{missing[1]}".lstrip(".")
            raise RequestError(f"`{param}` is required.", param=param) from None
        param = f"{at}{path}".lstrip(".").removesuffix("[...]")
        raise invalid(param, cause[:200]) from None


def extra_fields(fields: Mapping[str, Any], body: msgspec.Struct) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in body.__struct_fields__}


def invalid(param: str, cause: str) -> RequestError:
    return RequestError(f"Invalid `{param}`: {cause}.", param=param)


def unsupported(param: str, why: str) -> RequestError:
    message = f"`{param}` is not supported: {why}."
    return RequestError(message, param=param, code="unsupported_parameter")


def refuse_unsupported(fields: Mapping[str, Any], reasons: Mapping[str, str]) -> None:
    """A field that is false or empty asks for nothing, and passes."""
    for name in fields:
        if name in reasons and fields[name] not in ("", [], {}) and fields[name] is not False:
            raise unsupported(name, reasons[name])

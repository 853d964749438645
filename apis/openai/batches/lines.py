"""The lines of a batch: requests in, results out."""

import codecs
import secrets
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import IO, Any, Literal, NamedTuple, get_args

import msgspec
from msgspec import Raw, Struct

from tokenlane.apis.http.body import COMPRESSED, invalid, unsupported
from tokenlane.apis.http.context import RequestContext
from tokenlane.apis.http.limits import too_large
from tokenlane.apis.http.sse import escaped_lines, json_line
from tokenlane.apis.http.surrogates import replace_lone_surrogates
from tokenlane.apis.openai.store.batch_lease import LineResult
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.events import Usage
from tokenlane.pipeline.json_object import Json

Endpoint = Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"]

_LONGEST_ID = 512
_REPLY = b"\0"  # keeps its place, since JSON cannot hold this
_INTERACTIVE = {
    "stream": "a batch's replies are whole",
    "background": "a batch already runs in the background",
    "conversation": "a line may run again after a crash, and would then add its turn twice",
}


class Line(NamedTuple):
    """One request. If it has a `fault`, it cannot be sent."""

    number: int  # in the file, from 1, with blank lines counted
    custom_id: str | int | None
    url: str = ""
    body: bytes = b""
    model: str | None = None
    fault: RequestError | None = None


class _Envelope(Struct):
    custom_id: Any = None
    method: Any = None
    url: Any = None
    body: Raw = Raw(b"null")


class _Peek(Struct):
    """All else in a body is left to its route."""

    model: Any = None
    stream: Any = None
    background: Any = None
    conversation: Any = None


def raw_lines(file: IO[bytes], most: int) -> Iterator[tuple[int, bytes | None]]:
    """Those that are not blank, with their numbers. None stands for one of over `most` bytes."""
    room = most + len(codecs.BOM_UTF8 + b"\r\n") + 1
    for number, piece in enumerate(iter(lambda: file.readline(room), b""), 1):
        if number == 1 and piece.startswith(COMPRESSED):
            message = "The file of requests is compressed. It must be plain JSON Lines."
            raise RequestError(message, param="input_file_id")
        line, cut = piece.removeprefix(codecs.BOM_UTF8).strip(), len(piece) == room
        while len(piece) == room and not piece.endswith(b"\n"):
            piece = file.readline(room)
        if line:
            yield number, None if cut or len(line) > most else line


def read_lines(file: IO[bytes], most: int, endpoint: str | None) -> Iterator[Line]:
    """It blocks. With no `endpoint`, each line must name its own."""
    seen: set[bytes] = set()
    for number, text in raw_lines(file, most):
        custom_id = None
        try:
            if text is None:
                raise too_large("The line", most, "body_size")
            envelope = _decode(text, _Envelope, "The line")
            custom_id = _custom_id(envelope.custom_id)
            if (key := blake2b(repr(custom_id).encode(), digest_size=16).digest()) in seen:
                message = "An earlier line has the same `custom_id`."
                raise RequestError(message, param="custom_id", code="duplicate_custom_id")
            seen.add(key)
            line = _request(
                number, custom_id, envelope, [endpoint] if endpoint else get_args(Endpoint)
            )
        except RequestError as fault:
            line = Line(number, custom_id, fault=fault.with_traceback(None))
        yield line


def _decode(text: bytes, kind: type[Any], what: str) -> Any:
    try:
        mended = replace_lone_surrogates(text.decode())
        return msgspec.json.decode(mended, type=kind)
    except msgspec.ValidationError:
        raise RequestError(f"{what} must be a JSON object.", code="invalid_json_line") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        message = f"{what} is not valid JSON in UTF-8: {error}."
        raise RequestError(message, code="invalid_json_line") from None


def _custom_id(given: Any) -> str | int:
    if given is None:
        raise RequestError("`custom_id` is required.", param="custom_id")
    if type(given) not in (str, int) or len(str(given)) > _LONGEST_ID:
        raise invalid("custom_id", f"it must be a string of at most {_LONGEST_ID} characters")
    return given if isinstance(given, int) else str(given)


def _request(number: int, custom_id: str | int, given: _Envelope, urls: Sequence[str]) -> Line:
    if str(given.method or "POST").upper() != "POST":
        raise invalid("method", "it must be POST")
    url = given.url or (urls[0] if len(urls) == 1 else "")
    if url not in urls:
        raise invalid("url", f"it must be {' or '.join(urls)}")
    peek = _decode(body := bytes(given.body), _Peek, "`body`")
    for name, why in _INTERACTIVE.items():
        if getattr(peek, name):
            raise unsupported(f"body.{name}", why)
    return Line(number, custom_id, url, body, peek.model if isinstance(peek.model, str) else None)


def unsent(line: Line, fault: RequestError) -> LineResult:
    error = {"code": fault.code or "invalid_request", "message": str(fault), "param": fault.param}
    return LineResult(line.number, True, _encode(line, None, error | {"line": line.number}))


def answered(line: Line, context: RequestContext, reply: Sequence[bytes]) -> LineResult:
    """As at OpenAI, a request that its route refused has that reply, and no `error` of its own."""
    response = {"status_code": context.status, "request_id": context.id, "body": Raw(_REPLY)}
    head, tail = _encode(line, response, None).split(_REPLY)
    # Unlike an encoder, `join` lets go of the GIL while it copies.
    result = b"".join([head, *escaped_lines(b"".join(reply)), tail])
    return LineResult(line.number, context.status != 200, result, _usage(context.usage))


def _usage(given: Json) -> Usage:
    read, written = ("input", "output") if "input_tokens" in given else ("prompt", "completion")
    return Usage(
        given.get(f"{read}_tokens", 0),
        given.get(f"{read}_tokens_details", {}).get("cached_tokens", 0),
        given.get(f"{written}_tokens", 0),
        given.get(f"{written}_tokens_details", {}).get("reasoning_tokens", 0),
    )


def _encode(line: Line, response: Json | None, error: Json | None) -> bytes:
    head = {"id": f"batch_req_{secrets.token_hex(16)}", "custom_id": line.custom_id}
    return json_line(head | {"response": response, "error": error}) + b"\n"

"""Anthropic's manners: where its key goes, the shape of its errors, and its named events."""

import re

from tokenlane.apis.http.auth import authorization_keys
from tokenlane.apis.http.dialect import Dialect, Headers
from tokenlane.apis.http.sse import sse
from tokenlane.apis.observability import logs
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.json_object import Json

THREAD_UNSUPPORTED = "thread_unsupported_request"
TOOL_UNRESOLVED = "tool_reference_unresolved"

_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    **dict.fromkeys((408, 504), "timeout_error"),
    **dict.fromkeys((503, 529), "overloaded_error"),
}
# The pipeline blames fields under Chat's names.
_FIELDS = {"stop": "stop_sequences", "thinking_token_budget": "thinking"}
_LENGTHS = re.compile(r"context length is (\d+) tokens.*?(?:prompt has|needs \d+:) (\d+)")


def named_event(data: Json) -> bytes:
    return b"event: %b\n%b" % (data["type"].encode(), sse(data))


class AnthropicDialect(Dialect):
    """For the Messages API."""

    key_hint = "`x-api-key: KEY` or `Authorization: Bearer KEY`"
    id_headers = (b"x-request-id", b"request-id")
    keep_alive = named_event({"type": "ping"})

    def offered_keys(self, method: str | None, headers: Headers) -> list[bytes]:
        named = [headers[b"x-api-key"]] if b"x-api-key" in headers else []
        return named + authorization_keys(method, headers)

    def error_body(self, error: RequestError) -> Json:
        usual = "api_error" if error.status >= 500 else "invalid_request_error"
        detail: Json = {"type": _ERROR_TYPES.get(error.status, usual), "message": _message(error)}
        if error.code in (THREAD_UNSUPPORTED, TOOL_UNRESOLVED):
            detail["details"] = {"error_code": error.code}
        return {"type": "error", "error": detail, "request_id": logs.request_id.get()}


def _message(error: RequestError) -> str:
    message = str(error)
    if error.param in _FIELDS:
        return message.replace(f"`{error.param}`", f"`{_FIELDS[error.param]}`")
    if error.code != "context_length_exceeded":
        return message
    # Claude Code compacts when it reads these words, and the numbers tell it by how much.
    lengths = _LENGTHS.search(message)
    excess = f": {lengths[2]} tokens > {int(lengths[1]) - 1} maximum" if lengths else ""
    return f"prompt is too long{excess}. {message}"

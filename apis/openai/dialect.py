"""OpenAI's manners: where its key goes, the shape of its errors, and how its streams end."""

from tokenlane.apis.http.auth import authorization_keys
from tokenlane.apis.http.dialect import Dialect, Headers
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.json_object import Json

_KEY_HEADERS = (b"x-api-key", b"api-key")  # Gateways and Azure's clients use these.


class OpenAiDialect(Dialect):
    """Tokenlane's own routes speak it too."""

    key_hint = "`Authorization: Bearer KEY`"
    stream_end = b"data: [DONE]\n\n"

    def offered_keys(self, method: str | None, headers: Headers) -> list[bytes]:
        named = [headers[name] for name in _KEY_HEADERS if name in headers]
        return named + authorization_keys(method, headers)

    def error_body(self, error: RequestError) -> Json:
        return error_body(error)

    def socket_error(self, error: RequestError) -> Json:
        """Open Responses requires a code."""
        event = super().socket_error(error)
        event["error"]["code"] = error.code or event["error"]["type"]
        return event

    def counts_against_queue(self, method: str | None, path: str) -> bool:
        """Cancelling frees a place, so it must work when there is none."""
        return super().counts_against_queue(method, path) and not path.endswith("/cancel")


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status == 429 else kind
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }

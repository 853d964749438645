"""What differs between vendors' APIs on the way in and out of HTTP."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.json_object import Json

Headers = Mapping[bytes, bytes]
HeaderList = list[tuple[bytes, bytes]]


class Dialect(ABC):
    """How an API reads its key, words its errors and frames its streams. It keeps no state."""

    key_hint: str  # tells a client that has none where to put its key
    challenge = b"Bearer"  # for `WWW-Authenticate`
    id_headers: tuple[bytes, ...] = (b"x-request-id",)  # each carries a reply's request id
    keep_alive = b": keep-alive\n\n"  # sent into a stream that has been quiet
    stream_end = b""  # closes every stream, also one that failed

    @abstractmethod
    def offered_keys(self, method: str | None, headers: Headers) -> list[bytes]:
        """`method` is None for a connection that is not HTTP."""

    @abstractmethod
    def error_body(self, error: RequestError) -> Json: ...

    def socket_error(self, error: RequestError) -> Json:
        """The event that stands for an error reply on an open socket."""
        return {"type": "error", "status": error.status, **self.error_body(error)}

    def counts_against_queue(self, method: str | None, path: str) -> bool:
        return method == "POST"

"""uvicorn, with an orderly end."""

import signal
import socket
from types import FrameType

import uvicorn

from tokenlane.apis.http.admission import AdmissionMiddleware
from tokenlane.apis.http.connection import LimitedConnection
from tokenlane.apis.http.socket_connection import LimitedSocket

_INTERRUPTED_SECONDS = 1  # After Ctrl-C, somebody is waiting at the terminal.
_GRACE_SECONDS = 2


class HttpServer(uvicorn.Server):
    """On a signal it takes no more connections, and lets those that it has drain."""

    def __init__(self, admission: AdmissionMiddleware) -> None:
        super().__init__(
            uvicorn.Config(
                admission,
                http=LimitedConnection,
                ws=LimitedSocket,
                lifespan="on",
                log_config=None,
                access_log=False,
            )
        )
        self._admission, self._interrupted = admission, False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._interrupted |= sig == signal.SIGINT
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = self._admission.settings.drain_seconds
        seconds = min(seconds, _INTERRUPTED_SECONDS) if self._interrupted else seconds
        self._admission.drain(seconds)
        self.config.timeout_graceful_shutdown = int(seconds) + _GRACE_SECONDS
        await super().shutdown(sockets)

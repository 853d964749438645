"""The clocks that find a client which sends or reads too slowly."""

import asyncio
from collections.abc import Callable

from tokenlane.apis.http.admission import AdmissionMiddleware

_EARNS_TIME_BYTES = 8 << 20  # Each such piece of a body has `send_seconds` of its own.


class SendTimer:
    """Calls `refuse`, with a status and a message, if a request takes too long to arrive."""

    def __init__(self, admission: AdmissionMiddleware, refuse: Callable[[int, str], None]) -> None:
        self._admission, self._refuse = admission, refuse
        self._timer: asyncio.TimerHandle | None = None
        self._bytes = 0

    def start(self) -> None:
        """Unless it is running."""
        if not self._timer:
            seconds = self._admission.settings.limits.send_seconds
            message = f"The request took over {seconds:g} seconds to send (`limits.send_seconds`)."
            self._timer = asyncio.get_running_loop().call_later(seconds, self._refuse, 408, message)

    def count(self, size: int) -> None:
        self._bytes += size
        if self._bytes >= _EARNS_TIME_BYTES:
            self.stop()
            self.start()

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._bytes = None, 0

    def close(self) -> None:
        """Lets go of the connection, which refers back to this."""
        self.stop()
        self._refuse = lambda status, message: None


class ReadTimer:
    """Runs while a transport's buffer is full, and drops a client that takes nothing from it."""

    def __init__(self, admission: AdmissionMiddleware, transport: asyncio.Transport) -> None:
        self._admission, self._transport = admission, transport
        self._timer: asyncio.TimerHandle | None = None

    def start(self, before: int | None = None) -> None:
        unsent = self._transport.get_write_buffer_size()
        if before is not None and unsent >= before:
            self._transport.abort()
        else:
            seconds = self._admission.settings.limits.read_seconds
            self._timer = asyncio.get_running_loop().call_later(seconds, self.start, unsent)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

"""Where a server process gets its next deployment from: SIGHUP, or its supervisor."""

import asyncio
import logging
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Protocol

from tokenlane.deployment import Deployment
from tokenlane.pipeline.errors import ConfigError
from tokenlane.running import Succession

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1

# Reads the file again. It is given the deployment that runs, for what only a restart can change.
Reread = Callable[[Deployment], Deployment]


def log_outcome(fault: object = None) -> None:
    if fault:
        logger.error("The reload failed, and nothing has changed: %s", fault)
    else:
        logger.info("Reloaded")


class Control(Protocol):
    """A server process's line to whoever runs it."""

    def say(self, text: str) -> None: ...

    def ready(self, text: str) -> None: ...

    async def follow(self, succession: Succession) -> None:
        """Reloads when told to, until it is cancelled."""


class Alone:
    """For a server of one process. A SIGHUP during a start or a reload waits for its end."""

    def __init__(self, reread: Reread, say: Callable[[str], None]) -> None:
        self._reread, self._say = reread, say
        self._asked = asyncio.Event()
        signal.signal(signal.SIGHUP, lambda *_: self._asked.set())

    def say(self, text: str) -> None:
        self._say(text)

    ready = say

    async def follow(self, succession: Succession) -> None:
        loop = asyncio.get_running_loop()
        signal.signal(signal.SIGHUP, lambda *_: loop.call_soon_threadsafe(self._asked.set))
        try:
            while await self._asked.wait():
                self._asked.clear()
                try:
                    running = succession.current.deployment
                    await succession.prepare(await asyncio.to_thread(self._reread, running))
                except ConfigError as fault:
                    log_outcome(fault)
                else:
                    succession.commit()
                    log_outcome()
        finally:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)


class Supervised:
    """For one of several workers. All prepare, and then all commit or all discard."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def tell(self, kind: str, text: str = "") -> None:
        with suppress(OSError):
            self._pipe.send((kind, text))

    def say(self, text: str) -> None:
        self.tell("progress", text)

    def ready(self, text: str) -> None:
        self.tell("ready", text)

    async def follow(self, succession: Succession) -> None:
        with suppress(EOFError, ConnectionError):  # The supervisor has died, and so will this.
            while True:
                match await self._next_order():
                    case Deployment() as deployment:
                        try:
                            await succession.prepare(deployment)
                            self.tell("prepared")
                        except ConfigError as fault:
                            self.tell("unprepared", str(fault))
                    case "commit":
                        succession.commit()
                        self.tell("committed")
                    case "discard":
                        await succession.discard()

    async def _next_order(self) -> object:
        while not self._pipe.poll():
            await asyncio.sleep(_POLL_SECONDS)
        return await asyncio.to_thread(self._pipe.recv)

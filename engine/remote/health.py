"""Keeps track of whether an engine can serve."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from tokenlane.engine.remote.client import EngineFault, Stalled, Unreachable, UpstreamClient
from tokenlane.pipeline.errors import ConfigError

logger = logging.getLogger(__name__)

_START_SECONDS = 10
_PAUSE_SECONDS = {True: 2.0, False: 0.5}  # between looks at an engine that is up, or down


class HealthMonitor:
    """An engine is up from a successful `handshake` until it fails. Then it needs another."""

    def __init__(
        self,
        client: UpstreamClient,
        route: str,
        handshake: Callable[[], Awaitable[None]],
        patience: float,
    ) -> None:
        """`handshake` raises `EngineFault`, or `ConfigError` if waiting cannot help."""
        self._client, self._route = client, route
        self._handshake, self._patience = handshake, patience
        self.fault: str | None = "it has not answered yet"  # None: it is up
        self._mismatch: ConfigError | None = None
        self._looked, self._suspect = asyncio.Event(), asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Refuses an engine that is there and does not fit. One that is not there is awaited."""
        self._task = asyncio.create_task(self._run())
        with suppress(TimeoutError):
            await asyncio.wait_for(self._looked.wait(), _START_SECONDS)
        if self._mismatch:
            raise ConfigError(f"the engine at {self._client.url} cannot be used: {self._mismatch}")

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    def report(self, fault: EngineFault) -> None:
        """One request's failure may be its own, or that of one worker behind a router."""
        if isinstance(fault, Unreachable) or (
            isinstance(fault, Stalled) and self._silent_for(fault.seconds)
        ):
            self._set(str(fault))
        elif fault.status in (401, 403, 404):  # It has been replaced by another.
            self._set(self._client.quote(fault))
        elif fault.status >= 500:
            logger.warning(
                "The engine at %s failed: %s", self._client.url, self._client.quote(fault)
            )
            self._suspect.set()

    async def _run(self) -> None:
        while True:
            self._suspect.clear()
            try:
                await self._look()
            except EngineFault as fault:
                self._set(self._client.quote(fault))
            except ConfigError as mismatch:
                self._mismatch = mismatch
                self._set(str(mismatch))
            except Exception:  # The monitor must outlive anything, or nothing would recover.
                logger.exception("Checking the engine at %s failed", self._client.url)
                self._set("it could not be checked")
            self._looked.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._suspect.wait(), _PAUSE_SECONDS[not self.fault])

    async def _look(self) -> None:
        try:
            async with asyncio.timeout(self._patience):
                await self._client.ask(self._route, object)
        except TimeoutError:
            if self._silent_for(self._patience):  # While tokens flow, it is only busy.
                raise EngineFault(504, "it does not answer") from None
        except EngineFault as fault:
            if fault.status not in (401, 403):  # `handshake` says more about a key.
                raise
        if self.fault:
            await self._handshake()
            self._set(None)

    def _silent_for(self, seconds: float) -> bool:
        # A stream's own last token came a moment before its wait began, on a coarse clock.
        return asyncio.get_running_loop().time() - self._client.heard_at >= 0.9 * seconds

    def _set(self, fault: str | None) -> None:
        if fault != self.fault and self._looked.is_set():
            state = f"cannot serve: {fault}" if fault else "is up"
            logger.warning("The engine at %s %s", self._client.url, state)
        self.fault = fault

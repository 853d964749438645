"""One sequence's HTTP request, as a stream of steps."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiohttp
import msgspec

from tokenlane.engine.remote.client import EngineFault, RemoteOptions, Stalled, UpstreamClient
from tokenlane.engine.remote.stream_parser import StreamParser
from tokenlane.pipeline.executor import GenerationRequest, Step
from tokenlane.pipeline.heavy_work import heavy_work

_RETRY_PAUSES = (0.0, 0.25)  # The first is for a pooled connection that the engine had closed.
_DRAIN_SECONDS = 1
_LONG_FRAME_BYTES, _MOST_FRAME_BYTES = 256 << 10, 256 << 20


class UpstreamResponse:
    """One attempt. Its methods raise `EngineFault`."""

    def __init__(
        self, client: UpstreamClient, response: aiohttp.ClientResponse, parser: StreamParser
    ) -> None:
        self._client, self._response, self._parser = client, response, parser
        self._streamed = response.content_type != "application/json"
        self._loop = asyncio.get_running_loop()
        self._unread = bytearray()
        self._ended = False
        self._fault: EngineFault | None = None

    @classmethod
    async def open(
        cls, client: UpstreamClient, route: str, body: bytes, parser: StreamParser
    ) -> "tuple[UpstreamResponse, Step]":
        upstream = cls(client, await client.send(route, body), parser)
        try:
            return upstream, await upstream.step()
        except BaseException:
            upstream.close()
            raise

    async def step(self) -> Step:
        parser = self._parser
        while not parser.has_step:  # The tokens that came before a fault are delivered first.
            if self._fault:
                raise self._fault
            if self._ended:
                raise EngineFault(502, "its stream ended without a finish reason")
            await self._receive()
        self._client.heard_at = self._loop.time()
        if parser.finish:
            # Usage may follow, and only a connection that was read to its end can be reused.
            with suppress(TimeoutError):
                async with asyncio.timeout(_DRAIN_SECONDS):
                    while not (self._ended or self._fault or parser.overrun):
                        await self._receive()
        return parser.take()

    def close(self) -> None:
        """All three engines abort a request whose connection closes."""
        self._response.close()

    async def _receive(self) -> None:
        try:
            data = await self._response.content.readany()
        except aiohttp.ClientError:
            self._fault = EngineFault(502, "its stream broke off")
            return
        self._ended = not data
        try:
            if data and not (self._streamed and b"\n" in data):
                self._keep(data)
            elif len(self._unread) > _LONG_FRAME_BYTES:  # a long prompt's logprobs
                await asyncio.to_thread(self._parse_in_turn, data)
            else:
                self._parse(data)
        except EngineFault as fault:
            self._fault = fault
        except (msgspec.DecodeError, LookupError) as error:
            self._fault = EngineFault(502, f"its answer cannot be read ({error})")

    def _keep(self, data: bytes) -> None:
        self._unread += data
        if len(self._unread) > _MOST_FRAME_BYTES:
            raise EngineFault(502, "its answer is too long")

    def _parse_in_turn(self, data: bytes) -> None:
        with heavy_work():
            self._parse(data)

    def _parse(self, data: bytes) -> None:
        """`data` ends a frame or more."""
        if not self._streamed:
            self._parser.feed(memoryview(self._unread))
            return
        if not data:  # A line that was cut off is no frame.
            return
        first, *lines, rest = data.split(b"\n")
        self._unread += first
        ended: list[bytes | bytearray] = [self._unread, *lines]
        self._unread = bytearray(rest)
        for line in ended:
            if line.startswith(b"data:") and not line.endswith((b"[DONE]", b"[DONE]\r")):
                self._parser.feed(memoryview(line)[5:])


Opener = Callable[[GenerationRequest], Awaitable[tuple[UpstreamResponse, Step]]]


class RemoteStream:
    """Begins at once. Until the first token has come, a failed attempt is made again."""

    def __init__(
        self,
        client: UpstreamClient,
        options: RemoteOptions,
        request: GenerationRequest,
        opener: Opener,
        on_fault: Callable[[EngineFault], None],
    ) -> None:
        self._client, self._options, self._open, self._on_fault = client, options, opener, on_fault
        self._upstream: UpstreamResponse | None = None
        self._first_taken = False
        self.first_step = asyncio.create_task(self._first(request))

    async def next(self) -> Step:
        if not self._first_taken:
            self._first_taken = True
            return await self.first_step
        assert self._upstream is not None
        try:
            async with asyncio.timeout(self._options.token_timeout):
                return await self._upstream.step()
        except TimeoutError:
            raise self._failed(Stalled(self._options.token_timeout)) from None
        except EngineFault as fault:
            raise self._failed(fault) from None

    def close(self) -> None:
        if not self.first_step.cancel() and not self.first_step.cancelled():
            self.first_step.exception()  # A sibling's failure may have been reported instead.
        self._disconnect()

    def _disconnect(self) -> None:
        if self._upstream:
            self._upstream.close()

    async def _first(self, request: GenerationRequest) -> Step:
        return await self._begin(request)

    async def _begin(self, request: GenerationRequest) -> Step:
        pauses = list(_RETRY_PAUSES)
        try:
            async with asyncio.timeout(self._options.first_token_timeout):
                while True:
                    try:
                        self._upstream, step = await self._open(request)
                        return step
                    except EngineFault as fault:
                        if fault.status not in (502, 503) or not pauses:
                            raise self._failed(fault) from None
                    await asyncio.sleep(pauses.pop(0))
        except TimeoutError:
            raise self._failed(Stalled(self._options.first_token_timeout)) from None

    def _failed(self, fault: EngineFault) -> Exception:
        self._disconnect()
        self._on_fault(fault)
        return self._client.for_client(fault)

"""The server's side of compiling: limits, fallbacks and the cache."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from hashlib import blake2b
from typing import Literal

import msgspec
from cachetools import LRUCache

from tokenlane.engine.grammar.server.fork_client import ForkServerClient
from tokenlane.engine.local.messages import Compiled, CompileJob, Grammar
from tokenlane.pipeline.constraint import Constraint
from tokenlane.pipeline.errors import RequestError, ServerError

Mode = Literal["masks", "vet", "lazy"]

# Of CPU time: for the first grammar, and for each looser one. Together they stay under ten.
_SECONDS = (6.0, 1.5, 1.5)
_PATIENCE = 20  # times a job's CPU time, after which its child counts as stopped from outside
_ATTEMPTS = 2
_MOST_AT_ONCE = 8
_CACHE_BYTES = 64 << 20
_ENTRY_BYTES = 1024
_INLINE_BYTES = 1 << 20


class Compiler:
    """Keeps what compiled and what was a grammar's own fault, but never the machine's."""

    def __init__(
        self, forks: ForkServerClient, on_load: Callable[[int], None] = lambda _: None
    ) -> None:
        """`on_load` is told how many compilations are running, whenever that changes."""
        self._forks, self._on_load = forks, on_load
        self._slots = asyncio.Semaphore(_MOST_AT_ONCE)
        self._active = 0
        self._running: dict[bytes, asyncio.Task[Compiled | None]] = {}
        self._known: LRUCache[bytes, Compiled] = LRUCache(
            _CACHE_BYTES, getsizeof=lambda x: min(len(x.serialized) + _ENTRY_BYTES, _CACHE_BYTES)
        )

    async def compile(self, constraint: Constraint) -> Grammar:
        return (await self.first_of(constraint.grammars, constraint, "masks"))[1]

    async def first_of(
        self,
        grammars: Sequence[bytes],
        constraint: Constraint,
        mode: Mode,
        *,
        tool: str | None = None,
        extra_seconds: float = 0,
    ) -> tuple[int, Grammar]:
        """The first that compiles, after its place. `tool` is whose grammars they are."""

        def job_at(place: int) -> tuple[bytes, CompileJob]:
            seconds = _SECONDS[place] + extra_seconds
            job = CompileJob(grammars[place], constraint.compact_json, seconds, mode)
            return blake2b(msgspec.msgpack.encode((job, constraint.cache_salt))).digest(), job

        for place in (places := range(min(len(grammars), len(_SECONDS)))):
            ready = isinstance(grammars, tuple | list) and len(grammars[place]) < _INLINE_BYTES
            try:
                key, job = job_at(place) if ready else await asyncio.to_thread(job_at, place)
            except RequestError:  # It is too large to be written.
                if place == places[-1]:
                    raise
                continue
            if not (result := self._known.get(key) or await self._shared(key, job)).fault:
                return place, Grammar(key, result.serialized, lazy=mode == "lazy")
        param, whose = ("tools", f"the tool `{tool}`: ") if tool else (constraint.param, "")
        raise RequestError(f"Invalid `{param}`: {whose}{result.fault.rstrip('.')}.", param=param)

    async def _shared(self, key: bytes, job: CompileJob) -> Compiled:
        if key not in self._running:
            self._running[key] = asyncio.create_task(self._compile(key, job))
        # Shielded, since other requests may be waiting for the same one.
        if (result := await asyncio.shield(self._running[key])) is None:
            raise ServerError(
                "The process that compiles grammars was ended. Try again.", status=503
            )
        return result

    async def _compile(self, key: bytes, job: CompileJob) -> Compiled | None:
        try:
            async with self._slots:
                self._count(1)
                try:
                    for _ in range(_ATTEMPTS):
                        # A child that is killed from outside says nothing, or not all.
                        with suppress(OSError, msgspec.DecodeError):
                            self._known[key] = result = await self._ask(job)
                            return result
                finally:
                    self._count(-1)
        finally:
            del self._running[key]
        return None

    async def _ask(self, job: CompileJob) -> Compiled:
        reader, writer = await asyncio.open_unix_connection(sock=await self._forks.open_job())
        with closing(writer):
            writer.write(msgspec.msgpack.encode(job))
            writer.write_eof()
            answer = await asyncio.wait_for(reader.read(), _PATIENCE * job.seconds)
        return msgspec.msgpack.decode(answer, type=Compiled)

    def _count(self, change: int) -> None:
        self._active += change
        self._on_load(self._active)

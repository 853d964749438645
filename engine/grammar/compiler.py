"""The server's side of compiling: limits, fallbacks and the cache."""

import asyncio
import socket
import time
from collections.abc import Callable
from hashlib import blake2b

import msgspec
from cachetools import LRUCache, TTLCache

from tokenlane.engine.local.messages import Compiled, CompileJob, Grammar
from tokenlane.pipeline.constraint import Constraint
from tokenlane.pipeline.errors import RequestError

# For a constraint's first grammar, and for each looser one. Together they stay under ten.
_SECONDS = (6.0, 1.5, 1.5)
_MOST_AT_ONCE = 8
_CACHE_BYTES = 64 << 20
_ENTRY_BYTES = 1024
# A grammar that ran out of time may succeed once the machine is less busy.
_RETRY_SECONDS = 600


class Compiler:
    def __init__(self, forge: socket.socket, on_load: Callable[[int], None]) -> None:
        """`on_load` is told how many compilations are running, whenever that changes."""
        self._forge, self._on_load = forge, on_load
        self._slots = asyncio.Semaphore(_MOST_AT_ONCE)
        self._active = 0
        self._too_complex: TTLCache[bytes, Compiled] = TTLCache(1024, _RETRY_SECONDS)
        self._running: dict[bytes, asyncio.Task[Compiled]] = {}
        self._known: LRUCache[bytes, Compiled] = LRUCache(
            _CACHE_BYTES, getsizeof=lambda x: min(len(x.serialized) + _ENTRY_BYTES, _CACHE_BYTES)
        )

    async def compile(self, constraint: Constraint) -> Grammar:
        for grammar, seconds in zip(constraint.grammars, _SECONDS, strict=False):
            job = CompileJob(grammar, constraint.compact_json, seconds)
            named = (grammar, job.compact_json, constraint.cache_salt)
            key = blake2b(msgspec.msgpack.encode(named)).digest()
            if (result := self._known.get(key) or self._too_complex.get(key)) is None:
                if key not in self._running:
                    self._running[key] = asyncio.create_task(self._compile(key, job))
                # Shielded, since other requests may be waiting for the same one.
                result = await asyncio.shield(self._running[key])
            if not result.fault:
                return Grammar(key, result.serialized)
        assert result is not None
        message = f"Invalid `{constraint.param}`: {result.fault.rstrip('.')}."
        raise RequestError(message, param=constraint.param)

    async def _compile(self, key: bytes, job: CompileJob) -> Compiled:
        try:
            async with self._slots:
                self._count(1)
                started = time.monotonic()
                try:
                    answer = await self._ask(job)
                finally:
                    self._count(-1)
        finally:
            del self._running[key]
        if answer:
            self._known[key] = msgspec.msgpack.decode(answer, type=Compiled)
            return self._known[key]
        timed_out = time.monotonic() - started >= job.seconds
        limit = f"{_SECONDS[0]:g} seconds" if timed_out else "the memory limit"
        self._too_complex[key] = Compiled(fault=f"it is too complex to compile within {limit}")
        return self._too_complex[key]

    async def _ask(self, job: CompileJob) -> bytes:
        """Empty if the child died."""
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._forge, [b"."], [theirs.fileno()])
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        try:
            writer.write(msgspec.msgpack.encode(job))
            writer.write_eof()
            return await reader.read()
        finally:
            writer.close()

    def _count(self, change: int) -> None:
        self._active += change
        self._on_load(self._active)

"""What sockets remember of responses that were not stored."""

import asyncio
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import msgspec

from tokenlane.apis.openai.store.chains import ChainNode
from tokenlane.apis.openai.store.encoding import decode_stored, encode_stored


class _Kept(NamedTuple):
    response_id: str
    chain: bytes  # Encoded, it is several times smaller, and its size is known.


class SocketMemory:
    """The last such response of each lane of each socket, within one limit for the server."""

    def __init__(self) -> None:
        self._sockets: dict[Hashable, dict[str | None, _Kept]] = {}
        self._sizes: Counter[Hashable] = Counter()

    async def keep(
        self,
        socket: Hashable,
        lane: str | None,
        response_id: str,
        chain: list[ChainNode],
        most: int,
    ) -> None:
        """Over `most` bytes, the socket that holds most loses its oldest."""
        encoded = await asyncio.to_thread(encode_stored, chain)
        self.forget(socket, lane)
        self._sockets.setdefault(socket, {})[lane] = _Kept(response_id, encoded)
        self._sizes[socket] += len(encoded)
        while self._sizes.total() > most:
            ((largest, _),) = self._sizes.most_common(1)
            self.forget(largest, next(iter(self._sockets[largest])))

    async def recall(self, socket: Hashable, response_id: str) -> list[ChainNode] | None:
        for kept in self._sockets.get(socket, {}).values():
            if kept.response_id == response_id:
                return await asyncio.to_thread(_decoded, kept.chain)
        return None

    def forget(self, socket: Hashable, lane: str | None, response_id: str | None = None) -> None:
        """With `response_id`, only if that is the one which the lane has."""
        kept = self._sockets.get(socket, {}).get(lane)
        if kept and response_id in (None, kept.response_id):
            del self._sockets[socket][lane]
            self._sizes[socket] -= len(kept.chain)

    def release(self, socket: Hashable) -> None:
        self._sockets.pop(socket, None)
        self._sizes.pop(socket, None)


def _decoded(chain: bytes) -> list[ChainNode]:
    return msgspec.convert(decode_stored(chain), list[ChainNode])

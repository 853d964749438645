"""A long prompt's logprobs are millions of objects, too many to decode in one call."""

from typing import Literal

import msgspec
from msgspec import Raw, Struct

from tokenlane.engine.local.messages import LoadFailed, Outputs, Ready
from tokenlane.pipeline.events import Token
from tokenlane.pipeline.executor import Statistics, Step
from tokenlane.pipeline.pacing import give_way

WorkerMessage = Ready | LoadFailed | Outputs | Statistics

_LONG_BYTES = 256 << 10
_decode_token = msgspec.msgpack.Decoder(Token).decode


class PackedStep(Struct, frozen=True, array_like=True):
    """A `Step` whose prompt's logprobs are still encoded."""

    tokens: tuple[Token, ...]
    finish_reason: Literal["stop", "length"] | None = None
    cached_tokens: int = 0
    prompt_logprobs: tuple[Raw, ...] | None = None
    prompt_tokens: int = 0

    async def unpacked(self) -> Step:
        scored = []
        for each in self.prompt_logprobs or ():
            await give_way()
            scored.append(_decode_token(each))
        prompt = None if self.prompt_logprobs is None else tuple(scored)
        return Step(self.tokens, self.finish_reason, self.cached_tokens, prompt, self.prompt_tokens)


class _PackedOutputs(Outputs, tag="Outputs"):
    steps: list[tuple[int, PackedStep]] = []  # type: ignore[assignment]


class MessageDecoder:
    """The steps of a long message come packed."""

    def __init__(self) -> None:
        self._short = msgspec.msgpack.Decoder(WorkerMessage)
        self._long = msgspec.msgpack.Decoder(Ready | LoadFailed | _PackedOutputs | Statistics)

    def decode(self, data: bytearray) -> WorkerMessage:
        message: WorkerMessage = (self._long if len(data) > _LONG_BYTES else self._short).decode(
            data
        )
        return message

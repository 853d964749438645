"""Prompts in a reply: their text for `echo`, and their logprobs."""

from collections.abc import Awaitable, Callable, Sequence
from hashlib import blake2b
from itertools import accumulate
from typing import NamedTuple

import msgspec

from tokenlane.apis.openai.common.gathered import ScoredTokens
from tokenlane.pipeline.events import Event, Finished, PromptLogprobs, Refusal, Text
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.pacing import give_way
from tokenlane.pipeline.reply import Reply
from tokenlane.pipeline.request import Completion
from tokenlane.pipeline.resolve import check_token_ids

_DIGESTED_AT_ONCE = 2048

# Takes a prompt's number, and the text and the ids that would be shown of it. It may refuse.
CheckEcho = Callable[[int, str, Sequence[int]], Awaitable[None]]


class Echo(NamedTuple):
    text: str
    tokens: ScoredTokens | None  # None: the prompt has no logprobs


class _Source(NamedTuple):
    text: str | None
    ids: Sequence[int]
    scored: PromptLogprobs | None


class Echoes:
    """Works each prompt out once for all its choices, unless middleware has made them differ."""

    def __init__(
        self, reply: Reply, model: ModelInfo, check: CheckEcho | None, *, with_text: bool
    ) -> None:
        self._reply, self._model, self._check, self._with_text = reply, model, check, with_text
        self._known: dict[int, tuple[bytes, Echo]] = {}  # by prompt, with its source's digest

    async def of(self, index: int, scored: PromptLogprobs | None) -> Echo:
        source = self._source(index, scored) if self._with_text else _Source("", (), scored)
        prompt, key = index // self._reply.n, await _digest(source)
        if prompt not in self._known or self._known[prompt][0] != key:
            if self._check:  # Only now is it plain what middleware has made of the prompt.
                await self._check(
                    prompt, source.text or "", source.ids if source.text is None else ()
                )
            if self._check and scored:
                await self._check(prompt, "", [token.id for token in scored.tokens])
            self._known[prompt] = key, await self._work_out(source)
        return self._known[prompt][1]

    def _source(self, index: int, scored: PromptLogprobs | None) -> _Source:
        request = self._reply.choices[index].request
        ids, payload = request.token_ids, request.payload
        text = None if request.prompt is None else str(request.prompt)
        if ids is None and isinstance(payload, Completion):  # Middleware answered by itself.
            if isinstance(payload.prompt, str):
                text, ids = payload.prompt, [token.id for token in scored.tokens] if scored else []
            else:
                ids = payload.prompt
            check_token_ids(ids, self._model, "prompt")
        return _Source(text, ids or (), scored)

    async def _work_out(self, source: _Source) -> Echo:
        if source.text is not None and not source.scored:
            return Echo(source.text, None)
        pieces = []
        for piece in self._model.vocabulary.iter_pieces(source.ids):
            pieces.append(piece)
            await give_way()
        decoded = "".join(pieces)
        text = decoded if source.text is None else source.text
        if not source.scored:
            return Echo(text, None)
        # The tokenizer may have put a BOS or a space before the text.
        added = max(decoded.rfind(text), 0)
        scored, tokens = source.scored.tokens, ScoredTokens()
        lengths = map(len, pieces[:-1]) if self._with_text else [0] * len(scored)
        for token, start in zip(scored, accumulate(lengths, initial=-added), strict=False):
            tokens.add(token, min(max(start, 0), len(text)))
            await give_way()
        return Echo(text, tokens)


async def _digest(source: _Source) -> bytes:
    """To keep the source itself would take ten times the memory."""
    digest = blake2b(msgspec.msgpack.encode((source.text, source.ids), enc_hook=int))
    tokens = source.scored.tokens if source.scored else ()
    for start in range(0, len(tokens), _DIGESTED_AT_ONCE):
        await give_way()
        part = tokens[start : start + _DIGESTED_AT_ONCE]
        digest.update(msgspec.msgpack.encode(part, enc_hook=float))
    return digest.digest()


def shows(event: Event) -> bool:
    """The echo waits for such an event, since the prompt's logprobs may follow any other."""
    if isinstance(event, Text):
        return bool(event.text or event.tokens)
    return isinstance(event, Refusal | Finished)

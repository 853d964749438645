"""Finds ids again for the tokens that llama.cpp leaves out of its streams.

It sends nothing while its text ends inside a character. The next frame has all the text since,
and the count of tokens, but only the last id.
"""

from collections.abc import Sequence
from itertools import cycle, islice

from tokenlane.pipeline.model import ModelInfo

_UNFINISHED_CHARACTER = (b"\xf0", b"\x9f", b"\x98")
_MOST_SEARCHED_BYTES = 256


class IdRecovery:
    """Works from the text of a frame and the vocabulary's bytes."""

    def __init__(self, model: ModelInfo) -> None:
        """Slow: call it in a thread."""
        self._vocabulary = vocabulary = model.vocabulary
        ordinary = (i for i in range(model.vocab_size) if i not in vocabulary.special_ids)
        self._ids = {vocabulary.token_bytes(token_id): token_id for token_id in ordinary}

    def recover(self, count: int, text: str, sent: Sequence[int]) -> list[int]:
        """Ids that, followed by those `sent`, spell `text`: `count` of them, where that can be."""
        if not sent:  # The reply ended inside a character, whose bytes are never sent.
            pieces = islice(cycle(_UNFINISHED_CHARACTER), count)
            return [self._ids[piece] for piece in pieces if piece in self._ids]
        data, end = text.encode(), b"".join(map(self._vocabulary.token_bytes, sent))
        if not data.endswith(end):  # Bytes that are not UTF-8 were replaced in the text.
            end = end.decode(errors="replace").encode()
        return self._spell(data.removesuffix(end), count)

    def _spell(self, data: bytes, count: int) -> list[int]:
        if len(data) > _MOST_SEARCHED_BYTES:
            head, rest = data[:_MOST_SEARCHED_BYTES], data[_MOST_SEARCHED_BYTES:]
            first = self._spell(head, count * len(head) // len(data))
            return first + self._spell(rest, count - len(first))
        # For each beginning of the data, one spelling with each possible number of tokens.
        spellings: list[dict[int, tuple[int, ...]]] = [{0: ()}, *({} for _ in data)]
        for end in range(1, len(data) + 1):
            for start in range(end):
                if (token_id := self._ids.get(data[start:end])) is not None:
                    for length, ids in spellings[start].items():
                        if length + 1 not in spellings[end]:
                            spellings[end][length + 1] = (*ids, token_id)
        return list(min(spellings[-1].values(), key=lambda ids: abs(len(ids) - count), default=()))

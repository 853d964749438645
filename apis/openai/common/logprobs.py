"""Logprobs in the shapes that several APIs share."""

from collections.abc import Iterable, Sequence
from typing import Any

from tokenlane.apis.http.long_json import LongArray
from tokenlane.apis.openai.common.gathered import TOKENS_AT_ONCE, ScoredTokens, spelled
from tokenlane.pipeline.events import Token
from tokenlane.pipeline.vocabulary import Vocabulary


def finite(logprob: float) -> float:
    """JSON has no infinity. OpenAI writes this instead."""
    return max(logprob, -9999.0)


def token_entries(vocabulary: Vocabulary, tokens: Iterable[Token]) -> list[dict[str, Any]]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        return {
            "token": vocabulary.token_text(token_id),
            "logprob": finite(logprob),
            "bytes": list(vocabulary.token_bytes(token_id)),
        }

    return [
        entry(token.id, token.logprobs.logprob)
        | {"top_logprobs": [entry(*other) for other in token.logprobs.top]}
        for token in tokens
        if token.logprobs
    ]


def entries_in_slices(vocabulary: Vocabulary, tokens: Sequence[Token]) -> list[Any] | LongArray:
    """For one event's, which are many if a parser has held its text back."""
    if len(tokens) <= TOKENS_AT_ONCE:
        return token_entries(vocabulary, tokens)
    starts = range(0, len(tokens), TOKENS_AT_ONCE)
    parts = [tokens[start : start + TOKENS_AT_ONCE] for start in starts]
    return LongArray(lambda: (token_entries(vocabulary, part) for part in parts))


def long_entries(vocabulary: Vocabulary, tokens: ScoredTokens) -> LongArray:
    return spelled(lambda part: token_entries(vocabulary, part), tokens)


def prompt_logprobs(vocabulary: Vocabulary, tokens: ScoredTokens) -> LongArray:
    """In vLLM's shape: for each place, the prompt's token and the alternatives, by id."""

    def place(token: Token) -> dict[str, Any] | None:
        if (scores := token.logprobs) is None:
            return None
        ranked = {token.id: (scores.logprob, scores.rank)}
        ranked |= {i: (logprob, rank) for rank, (i, logprob) in enumerate(scores.top, 1)}
        return {
            str(token_id): {
                "logprob": finite(logprob),
                "rank": rank,
                "decoded_token": vocabulary.token_text(token_id),
            }
            for token_id, (logprob, rank) in ranked.items()
        }

    return spelled(lambda part: list(map(place, part)), tokens)

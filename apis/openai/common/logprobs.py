"""Logprobs in the shape that Chat and Responses share."""

from collections.abc import Iterable
from typing import Any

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

"""What one sequence gains in one step: its draft is checked, and so are its limits."""

from collections.abc import Sequence as Tokens
from typing import Literal

from tokenlane.engine.scheduling.sequence import Sequence
from tokenlane.pipeline.events import Token
from tokenlane.pipeline.executor import Step


class DraftVerifier:
    """Takes sampled tokens for as long as they equal the draft, and then one more."""

    __slots__ = ("_unchecked", "draft", "finish_reason", "row", "sequence", "stuck", "tokens")

    def __init__(self, sequence: Sequence, row: int, draft: Tokens[int]) -> None:
        self.sequence = sequence
        self.row = row  # of the logits for its next token
        self.tokens: list[Token] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self.stuck = False
        self.draft = draft
        self._unchecked = iter(draft)

    def accept(self, token: Token | None) -> bool:
        """Whether the next row of logits follows from this token."""
        if token is None:
            self.stuck = True
            return False
        sequence, request = self.sequence, self.sequence.request
        completed = sequence.matcher and sequence.matcher.accept(token.id)
        self.tokens.append(token)
        self.row += 1
        sequence.append(token.id)
        if request.max_tokens and (completed or token.id in request.stop_token_ids):
            self.finish_reason = "stop"
        elif sequence.generated >= request.max_tokens:
            self.finish_reason = "length"
        elif sequence.cues and sequence.cues.feed(token.id):
            sequence.awaits_grammar = True
            return False
        return not self.finish_reason and token.id == next(self._unchecked, None)

    def step(self) -> Step:
        sequence, request = self.sequence, self.sequence.request
        tokens = tuple(self.tokens) if request.max_tokens else ()
        if sequence.generated > len(self.tokens):
            return Step(tokens, self.finish_reason)
        scored = None if request.prompt_logprobs is None else tuple(sequence.prompt_logprobs)
        return Step(tokens, self.finish_reason, sequence.cached_tokens or 0, scored)

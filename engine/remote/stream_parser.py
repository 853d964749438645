"""What every engine's stream is read into."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Literal

from tokenlane.pipeline.events import Logprobs, Token
from tokenlane.pipeline.executor import GenerationRequest, Step


class StreamParser(ABC):
    """One sequence's frames. A subclass knows one engine's, and fills in the attributes."""

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        self.finish: Literal["stop", "length"] | None = None
        self.cached_tokens = 0
        self.prompt_tokens = 0
        self.prompt_logprobs: tuple[Token, ...] | None = None
        self.overrun = False  # The engine went on after what we took for the end.
        self._tokens: list[Token] = []
        self._cached_reported = 0

    @abstractmethod
    def feed(self, frame: memoryview) -> None:
        """Raises `EngineFault` or `msgspec.DecodeError`."""

    @property
    def has_step(self) -> bool:
        return bool(self._tokens or self.finish)

    def add(self, token: Token) -> None:
        """Stop tokens are matched here too, since no engine honours them in every case."""
        if self.finish:
            self.overrun = True
        elif self.request.max_tokens == 0:  # Engines are asked for one at least.
            self.finish = "length"
        else:
            self._tokens.append(token)
            if token.id in self.request.stop_token_ids:
                self.finish = "stop"

    def end(self, reason: Literal["stop", "length"]) -> None:
        self.finish = self.finish or reason

    def take(self) -> Step:
        cached = self.cached_tokens - self._cached_reported
        step = Step(
            tuple(self._tokens), self.finish, cached, self.prompt_logprobs, self.prompt_tokens
        )
        self._tokens, self._cached_reported, self.prompt_logprobs = [], self.cached_tokens, None
        return step

    def scored(
        self,
        token_id: int,
        logprob: float | None,
        others: Iterable[tuple[int, float | None]],
        rank: int | None = None,
        *,
        of_prompt: bool = False,
    ) -> Token:
        """`others` may be in any order, and more than were asked for."""
        known = {other: _number(value) for other, value in others}
        ranked = sorted(known.items(), key=lambda entry: -entry[1])
        count = self.request.prompt_logprobs if of_prompt else self.request.logprobs
        if (labels := self.request.label_token_ids) and not of_prompt:
            top = [(label, known[label]) for label in labels]
        else:
            top = ranked[:count]
            rank = rank or next((i for i, entry in enumerate(top, 1) if entry[0] == token_id), None)
        return Token(token_id, Logprobs(_number(logprob), rank, tuple(top)))


def _number(logprob: float | None) -> float:
    """JSON has no infinity, so engines write null."""
    return float("-inf") if logprob is None else logprob

"""On whose behalf a model works, and what it tells them as it goes."""

from collections.abc import Sequence

from tokenlane.pipeline.events import Usage
from tokenlane.pipeline.request import Timing


class Caller:
    """This one listens to nothing."""

    cache_salt = ""
    token_limit: int | None = None  # for prompts that are only counted

    def prepared(self, timings: Sequence[Timing], prompt: object) -> None:
        """Input processors have run. Called in a thread."""

    def stepped(self, gap: float | None) -> None:
        """A choice gained tokens, so many seconds after its last. None: these are its first."""

    def ended(self, reason: str, usage: Usage, timings: Sequence[Timing], unparsed: int) -> None:
        """A choice is over: for a finish reason, `invalid`, `error` or `abort`."""

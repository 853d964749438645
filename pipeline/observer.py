"""What a served model reports as it works on a request."""

from collections.abc import Sequence

from tokenlane.pipeline.events import Usage
from tokenlane.pipeline.request import Timing


class RequestObserver:
    """Is told of one request's progress, and gives its cache salt. This one ignores it all."""

    cache_salt = ""
    token_limit: int | None = None  # for prompts that are only counted

    def prepared(self, timings: Sequence[Timing], prompt: object) -> None:
        """Input processors have run. Called in a thread."""

    def stepped(self, gap: float | None) -> None:
        """A choice gained tokens, so many seconds after its last. None: these are its first."""

    def ended(self, reason: str, usage: Usage, timings: Sequence[Timing], unparsed: int) -> None:
        """A choice is over: for a finish reason, `invalid`, `error` or `abort`."""

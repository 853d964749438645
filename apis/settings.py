"""The operator's choices about the APIs."""

from tokenlane.apis.http.limits import Positive
from tokenlane.apis.http.settings import HttpSettings
from tokenlane.apis.openai.settings import ReasoningEvents, ReasoningField


class ApiSettings(HttpSettings, frozen=True, kw_only=True):
    """Those of HTTP, and each API's own."""

    reasoning_field: ReasoningField = "both"
    reasoning_events: ReasoningEvents = "openai"
    batch_concurrency: Positive = 256  # lines of one batch in flight

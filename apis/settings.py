"""The operator's choices about the APIs."""

from typing import Annotated, Literal

from msgspec import Meta

from tokenlane.apis.limits import Limits, Seconds
from tokenlane.pipeline.processor import Options

ReasoningField = Literal["both", "reasoning_content", "reasoning"]
ReasoningEvents = Literal["openai", "open_responses"]
ApiKey = Annotated[str, Meta(pattern=r"^[!-~]+$")]  # what a header can carry


class ApiSettings(Options, frozen=True, kw_only=True):
    reasoning_field: ReasoningField = "both"
    reasoning_events: ReasoningEvents = "openai"
    inspect: bool | Literal["auto"] = "auto"  # auto: for requests to a loopback address
    api_keys: list[ApiKey] = []
    cors_origins: list[str] = []
    limits: Limits = Limits()
    keep_alive_seconds: Seconds = 10
    drain_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 25
    log_format: Literal["auto", "json", "text"] = "auto"  # auto: text on a terminal
    log_requests: bool = True
    log_prompts: bool = False
    tracing: bool = False

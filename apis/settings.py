"""The operator's choices about the APIs."""

from typing import Literal

from tokenlane.pipeline.processor import Options

ReasoningField = Literal["both", "reasoning_content", "reasoning"]
ReasoningEvents = Literal["openai", "open_responses"]


class ApiSettings(Options, frozen=True, kw_only=True):
    reasoning_field: ReasoningField = "both"
    reasoning_events: ReasoningEvents = "openai"
    inspect: bool | Literal["auto"] = "auto"  # auto: for requests to a loopback address

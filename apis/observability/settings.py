"""The operator's choices about logs and traces."""

from typing import Annotated, Literal

from msgspec import Meta

from tokenlane.pipeline.processor import Options


class ObservabilitySettings(Options, frozen=True, kw_only=True):
    log_format: Literal["auto", "json", "text"] = "auto"  # auto: text on a terminal
    log_requests: bool = True
    log_prompts: bool = False
    tracing: bool = False
    inspect_requests: Annotated[int, Meta(ge=0, le=10_000)] = 0  # recent ones, for the inspector

"""The operator's choices about logs and traces."""

from typing import Literal

from tokenlane.pipeline.processor import Options


class ObservabilitySettings(Options, frozen=True, kw_only=True):
    log_format: Literal["auto", "json", "text"] = "auto"  # auto: text on a terminal
    log_requests: bool = True
    log_prompts: bool = False
    tracing: bool = False

"""The operator's choices that hold for every API."""

from typing import Annotated

from msgspec import Meta

from tokenlane.apis.http.limits import Limits, Seconds
from tokenlane.apis.observability.settings import ObservabilitySettings
from tokenlane.pipeline.processor import Options

ApiKey = Annotated[str, Meta(pattern=r"^[!-~]+$")]  # what a header can carry


class NamedKey(Options, frozen=True):
    """Plugins are told the name. Several keys may have one."""

    name: Annotated[str, Meta(min_length=1, max_length=128)]
    key: ApiKey


class HttpSettings(ObservabilitySettings, frozen=True, kw_only=True):
    api_keys: list[ApiKey | NamedKey] = []
    cors_origins: list[str] = []
    limits: Limits = Limits()
    keep_alive_seconds: Seconds = 10
    drain_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 25

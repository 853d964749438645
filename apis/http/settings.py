"""The operator's choices that hold for every API."""

from typing import Annotated

from msgspec import Meta

from tokenlane.apis.http.limits import Limits, Positive, Seconds
from tokenlane.apis.observability.settings import ObservabilitySettings
from tokenlane.pipeline.processor import Options

ApiKey = Annotated[str, Meta(pattern=r"^[!-~]+$")]  # what a header can carry


class KeyLimits(Options, frozen=True):
    """Each server process counts for itself."""

    concurrent_requests: Positive | None = None
    requests_per_minute: Positive | None = None
    tokens_per_minute: Positive | None = None


class NamedKey(Options, frozen=True):
    """The keys of one name share their limits and all that they have stored."""

    name: Annotated[str, Meta(min_length=1, max_length=128)]
    key: ApiKey
    models: list[str] | None = None  # None: all
    weight: Annotated[float, Meta(ge=0.001, le=1_000_000)] = 1
    limits: KeyLimits = KeyLimits()


class HttpSettings(ObservabilitySettings, frozen=True, kw_only=True):
    api_keys: list[ApiKey | NamedKey] = []
    cors_origins: list[str] = []
    limits: Limits = Limits()
    keep_alive_seconds: Seconds = 10
    drain_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 25

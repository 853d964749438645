"""The operator's choices that hold for every API."""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import force_setattr

from tokenlane.apis.http.limits import Limits, Positive, Seconds
from tokenlane.apis.observability.settings import ObservabilitySettings
from tokenlane.pipeline.processor import Options

# What a header can carry. A secret that was read from a file ends in a newline, which is dropped.
ApiKey = Annotated[str, Meta(pattern=r"^[!-~]+\s*$")]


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

    def __post_init__(self) -> None:
        force_setattr(self, "key", self.key.strip())


class HttpSettings(ObservabilitySettings, frozen=True, kw_only=True):
    api_keys: list[ApiKey | NamedKey] = []
    cors_origins: list[str] = []
    limits: Limits = Limits()
    keep_alive_seconds: Seconds = 10
    drain_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 25
    inspect: bool | Literal["auto"] = "auto"  # auto: for requests to a loopback address

    def __post_init__(self) -> None:
        keys = [key.strip() if isinstance(key, str) else key for key in self.api_keys]
        force_setattr(self, "api_keys", keys)

"""The operator's defaults and caps for sampling."""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import asdict

from tokenlane.pipeline.processor import InputProcessor, InputStage, Options
from tokenlane.pipeline.request import InputRequest


class _Values(Options, frozen=True):
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None


class SamplingDefaults(InputProcessor):
    """Fills in sampling values that a request leaves out, and lowers those over a cap."""

    class Settings(Options, frozen=True):
        defaults: _Values = _Values()
        caps: _Values = _Values()

    stage = InputStage.MESSAGES
    chains = ("chat", "completion")
    options_type = Settings

    def process(self, request: InputRequest) -> None:
        sampling, caps = request.sampling, asdict(self.options.caps)
        for name, default in asdict(self.options.defaults).items():
            given, cap = getattr(sampling, name), caps[name]
            if name == "max_tokens" and given is None:  # The rest of the context may be less.
                wanted = sampling.token_ceiling or default
                sampling.token_ceiling = min(filter(None, (wanted, cap)), default=None)
                continue
            value = default if given is None else given
            if cap is not None:
                value = getattr(self.model.sampling_defaults, name) if value is None else value
                value = cap if name == "top_k" and value <= 0 else min(value, cap)  # 0 is no limit.
            setattr(sampling, name, value)

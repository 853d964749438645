"""Input processors that no default chain has."""

import unicodedata
from functools import partial
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import asdict

from tokenlane.pipeline.processor import InputProcessor, InputStage, Options
from tokenlane.pipeline.prompt import join_texts
from tokenlane.pipeline.request import INSTRUCTING_ROLES, InputRequest, Message
from tokenlane.pipeline.truncation import drop_oldest_turns


class SystemPrompt(InputProcessor):
    """Gives every chat a system prompt."""

    class Settings(Options, frozen=True):
        text: str
        # What becomes of the client's own: it follows ours, it replaces ours, or it is dropped.
        client: Literal["follows", "wins", "dropped"] = "follows"

    stage = InputStage.MESSAGES
    chains = ("chat",)
    options_type = Settings

    def process(self, request: InputRequest) -> None:
        messages = request.chat.messages
        if self.options.client == "dropped":
            messages[:] = [message for message in messages if message.role not in INSTRUCTING_ROLES]
        if not messages or messages[0].role not in INSTRUCTING_ROLES:
            messages.insert(0, Message(role="system", content=self.options.text))
        elif self.options.client == "follows":
            messages[0].content = join_texts("\n\n", self.options.text, messages[0].text)


class NormalizeUnicode(InputProcessor):
    """Puts the client's text in one Unicode normal form."""

    class Settings(Options, frozen=True):
        form: Literal["NFC", "NFD", "NFKC", "NFKD"] = "NFC"

    stage = InputStage.MESSAGES
    options_type = Settings

    def process(self, request: InputRequest) -> None:
        request.rewrite_text(partial(unicodedata.normalize, self.options.form))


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
                sampling.token_ceiling = min(filter(None, (default, cap)), default=None)
                continue
            value = default if given is None else given
            if cap is not None:
                value = getattr(self.model.sampling_defaults, name) if value is None else value
                value = cap if name == "top_k" and value <= 0 else min(value, cap)  # 0 is no limit.
            setattr(sampling, name, value)


class TruncateHistory(InputProcessor):
    """Drops the oldest turns of a chat that does not fit the context."""

    stage = InputStage.MESSAGES
    chains = ("chat",)

    def process(self, request: InputRequest) -> None:
        drop_oldest_turns(request, self.model.context_length, self.count_tokens)

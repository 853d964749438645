"""What a plugin's failure may say. Its own exceptions may quote a prompt; our findings never do."""

import logging
from collections.abc import Iterable
from numbers import Real
from typing import get_args

import msgspec

from tokenlane.pipeline.attachment import Attachment
from tokenlane.pipeline.errors import PluginMistake, RequestError, ServerError
from tokenlane.pipeline.events import (
    Annotation,
    Citation,
    Event,
    Finished,
    FinishReason,
    Reasoning,
    Refusal,
    Text,
    ToolCallArguments,
    ToolCallStart,
)
from tokenlane.pipeline.image import ImagePart
from tokenlane.pipeline.prompt import MarkedText
from tokenlane.pipeline.request import Chat, Completion, Embedding, InputRequest, Message, TextPart

logger = logging.getLogger(__name__)

_NUMBERS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "max_tokens",
    "min_tokens",
    "priority",
)
_WITH_TEXT = frozenset((Text, Reasoning, Refusal, ToolCallArguments))


def is_built_in(plugin: object) -> bool:
    return type(plugin).__module__.startswith("tokenlane.")


def blame(name: str, error: BaseException, kind: str = "processor") -> RequestError:
    """For an error that was caught in the very frame that called the plugin."""
    if isinstance(error, RequestError):
        return error
    # With no frame of the plugin's, it is Python that objects to a method's parameters.
    miscalled = type(error) is TypeError and error.__traceback__ and not error.__traceback__.tb_next
    cause = str(error) if miscalled or isinstance(error, PluginMistake) else type(error).__name__
    logger.error("The %s `%s` failed: %s", kind, name, cause, exc_info=error)
    return ServerError(f"The {kind} `{name}` failed: {cause}.", code="plugin_failed")


def check_event(event: object) -> None:
    if type(event) in _WITH_TEXT and type(event.text) is str:  # type: ignore[attr-defined]
        return
    kind = type(event).__name__
    if not isinstance(event, Event):
        hint = "; wrap text in `Text`" if isinstance(event, str) else ""
        raise PluginMistake(f"it gave a `{kind}`, which is no event{hint}")
    if not isinstance(getattr(event, "text", ""), str):
        raise PluginMistake(f"the `text` of its `{kind}` is no `str`")
    if isinstance(event, Finished) and event.reason not in get_args(FinishReason):
        raise PluginMistake(f"a finish reason is one of {', '.join(get_args(FinishReason))}")
    if isinstance(event, Annotation | Citation | ToolCallStart):
        try:
            msgspec.json.decode(msgspec.json.encode(event), type=type(event))
        except (TypeError, ValueError) as error:  # These name types, and no values.
            raise PluginMistake(f"its `{kind}` is not JSON of the right types: {error}") from None


def fault_in(request: InputRequest) -> str | None:
    """What an input processor has left in a shape that later steps cannot read."""
    if not isinstance(request.payload, Chat | Completion | Embedding):
        return "`request.payload` must be a `Chat`, a `Completion` or an `Embedding`"
    if not isinstance(request.prompt, MarkedText | None):
        return f"`request.prompt` must be a `MarkedText`, not a `{type(request.prompt).__name__}`"
    for name in _NUMBERS:
        if not isinstance(getattr(request.sampling, name), Real | None):
            return f"`request.sampling.{name}` must be a number"
    ids = request.token_ids
    if ids is not None and not (isinstance(ids, list | tuple) and _all(ids, int)):
        return "`request.token_ids` must be a list of `int`"
    messages = request.payload.messages if isinstance(request.payload, Chat) else []
    if not (isinstance(messages, list | tuple) and _all(messages, Message)):
        return "`request.chat.messages` must be a list of `Message`"
    for content in (message.content for message in messages):
        parts = isinstance(content, list) and _all(content, TextPart, ImagePart, Attachment)
        if not (parts or isinstance(content, str | MarkedText | None)):
            return "a message's `content` must be a `str`, a `MarkedText` or a list of `TextPart`"
    return None


def _all(items: Iterable[object], *kinds: type) -> bool:
    return all(isinstance(item, kinds) for item in items)

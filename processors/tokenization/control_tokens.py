"""Which tokens only the template may write, and how a client's text is kept from spelling them."""

import re
import secrets
from collections.abc import Collection
from typing import Any

import msgspec

from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.prompt import MarkedText, Span
from tokenlane.pipeline.request import Chat, Message
from tokenlane.processors.formats.detection import (
    opens_reasoning,
    reasoning_format_of,
    tool_format_of,
)
from tokenlane.processors.formats.framing import words
from tokenlane.processors.history.calls import RESULT_TAGS
from tokenlane.processors.templates.model_templates import ModelTemplates
from tokenlane.processors.templates.renderer import OverLimit
from tokenlane.processors.text.matching import NEVER, any_of

_TAG = re.compile(r"<[^<>\s'\"]+>|\[/?[A-Z_]+\]")


def control_tokens(model: ModelInfo) -> dict[str, int]:
    """The special tokens, and the added tokens that mark turns, reasoning, calls or results."""
    samples = (sample for probed in ModelTemplates(model) for sample in probed.samples)
    written = {*RESULT_TAGS, *(tag for sample in samples for tag in _TAG.findall(sample))}
    return model.marker_tokens | {
        token.content: token_id
        for token_id, token in model.tokenizer.get_added_tokens_decoder().items()
        if token.special or token.content in written or token_id == model.image_token_id
    }


def _history_markers(model: ModelInfo, tokens: Collection[str]) -> set[str]:
    """The markers that the model writes inside its own turn, and templates split on."""
    reasoning = reasoning_format_of(model)
    if reasoning and not reasoning.history_markers():
        return set()
    calls = tool_format_of(model)
    framings = calls.framings() + (reasoning.history_markers() if reasoning else ())
    # Some families end one message and begin the next inside a turn. A client may not.
    user = [Message(role="user", content=".")]
    plain = "".join(x.sample(user, add_generation_prompt=False) for x in ModelTemplates(model))
    structure = {token for token in tokens if token in plain}.union(calls.text_closers)
    own = {word for framing in framings for word in words(framing) if len(word) > 2}
    return {word for word in own if not any(token in word for token in structure)}


class ControlTokenGuard:
    """Follows a client's text through a template.

    A secret mark goes after every character that could open a control token, not only after those
    that do: a template that joins or edits strings could otherwise assemble one. The mark is all
    digits, so it survives JSON, `repr` and changes of case.
    """

    def __init__(self, model: ModelInfo, most_characters: int) -> None:
        self._most_characters = most_characters
        tokens = control_tokens(model)
        self._mark = str(10**23 + secrets.randbelow(9 * 10**23))
        self._tokens = re.compile(f"({_unless_marked(tokens, self._mark)})")
        self._trusted = {token: Span(token, trusted=True) for token in tokens}
        self._firsts = tuple({token[0] for token in tokens})
        # What JSON shows of those characters, and of a `MarkedText`.
        self._signs = [*(msgspec.json.encode(first)[1:-1] for first in self._firsts), b'"spans":']
        tags = {tag for source in model.chat_templates.values() for tag in _TAG.findall(source)}
        # A template may look for these in a message, and they are no tokens anyway.
        harmless = {tag for tag in tags if not self._tokens.search(tag)}
        self._openers = _openers(tokens, harmless)
        self._assistant_openers = _openers(tokens, harmless | _history_markers(model, tokens))
        self._reasoning = reasoning_format_of(model)
        self._opened = bool(self._reasoning and opens_reasoning(model, self._reasoning))

    def protect(self, value: Any, assistant: bool = False) -> Any:
        """A copy of JSON data with its strings and keys marked.

        A past `assistant` turn keeps the markers that the model itself writes.
        """
        if isinstance(value, str):
            for first in self._firsts:  # Most text has none, and this is faster than a pattern.
                if first in value:
                    openers = self._assistant_openers if assistant else self._openers
                    return openers.sub(self._marked, value)
            return value
        protect = self.protect
        if isinstance(value, dict):
            return {protect(key): protect(item) for key, item in value.items()}
        if isinstance(value, list):
            return [protect(item) for item in value]
        if isinstance(value, MarkedText):
            return "".join(
                [x.text if x.trusted else protect(x.text, assistant) for x in value.spans]
            )
        return value

    def hide_mentions(self, message: Message) -> Message:
        """Templates cut a past answer at a reasoning marker, even where it is only spoken of."""
        markers = self._reasoning.framings() if self._reasoning else ()
        if not (self._reasoning and message.role == "assistant"):
            return message

        def hidden(text: str) -> str:
            for marker in markers:
                text = text.replace(marker, marker[0] + self._mark + marker[1:])
            return text

        text = message.text
        first, *rest = text.spans if isinstance(text, MarkedText) and text else (Span(str(text)),)
        thought = (
            0 if message.reasoning else self._reasoning.length_in(first.text, opened=self._opened)
        )
        shown = first.text if first.trusted else first.text[:thought] + hidden(first.text[thought:])
        spans = [x if x.trusted or x.image else Span(hidden(x.text)) for x in rest]
        content = message.content
        if shown != first.text or spans != rest:
            content = MarkedText((msgspec.structs.replace(first, text=shown), *spans))
        reasoning = message.reasoning and hidden(message.reasoning)
        return msgspec.structs.replace(message, content=content, reasoning=reasoning)

    def may_mark(self, written: bytes) -> bool:
        """Whether `protect` could change this JSON. Tools have thousands of strings to visit."""
        return any(sign in written for sign in self._signs)

    def reveal(self, rendered: str) -> MarkedText:
        """Removes the marks. Only the control tokens that had none are trusted."""
        pieces = self._tokens.split(rendered)
        if self._mark in rendered:
            pieces[::2] = [piece.replace(self._mark, "") for piece in pieces[::2]]
        spans: list[Span | None] = [None] * len(pieces)
        spans[::2] = [Span(piece) if piece else None for piece in pieces[::2]]
        spans[1::2] = map(self._trusted.__getitem__, pieces[1::2])
        return MarkedText(tuple(filter(None, spans)))

    def check_growth(self, chat: Chat, tools: bytes) -> None:
        """A mark is many characters, and takes a call into Python. `tools` is in JSON."""
        said = [(str(each.text), each.reasoning, each.tool_calls) for each in chat.messages]
        written = msgspec.json.encode((said, chat.template_arguments), enc_hook=str) + tools
        most = self._most_characters // len(self._mark)
        if len(written) > most and sum(map(written.count, self._signs)) > most:
            raise OverLimit.of_output(self._most_characters)

    def _marked(self, opener: re.Match[str]) -> str:
        return opener[1] or opener[0] + self._mark


def _unless_marked(tokens: Collection[str], mark: str) -> str:
    """Each branch begins with a plain character, which lets the pattern skip ahead to it."""
    branches = [
        f"{re.escape(first)}(?!{mark})(?:{any_of(t[1:] for t in tokens if t[0] == first)})"
        for first in {token[0] for token in tokens}
    ]
    return "|".join(branches) or NEVER


def _openers(tokens: Collection[str], kept: Collection[str]) -> re.Pattern[str]:
    """Matches a kept text as group 1, or else the first character of a possible token."""
    symbols = {token[0] for token in tokens if not (token[0].isalnum() or token[0].isspace())}
    # Marking every letter or space would change what templates trim and compare.
    others = [token for token in tokens if token[0] not in symbols]
    firsts = [f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in others]
    # Only what starts like a token needs keeping, and then as a whole.
    kept = [text for text in kept if text[0] in symbols or any(t in text for t in tokens)]
    return re.compile("|".join([f"({any_of(kept)})", any_of(symbols), *firsts]))

"""Tells the model what its reply is held to, so that it does not fight the grammar."""

import json
import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import InputProcessor, InputStage, Options
from tokenlane.pipeline.prompt import join_texts
from tokenlane.pipeline.request import INSTRUCTING_ROLES, Chat, InputRequest, Message, OutputFormat
from tokenlane.pipeline.truncation import fits, prompt_room
from tokenlane.processors.formats.arguments import dump
from tokenlane.processors.templates.model_templates import ModelTemplates
from tokenlane.processors.templates.response_format import ANY_OBJECT, VARIABLE, spell_format

_PROMPTING_ROLES = ("user", *INSTRUCTING_ROLES)
_LAYOUT = b" \t\r\n'\""


class DescribeSchema(InputProcessor):
    """Puts the reply's JSON Schema, or its choices, in the prompt."""

    stage = InputStage.MESSAGES
    chains = ("chat",)

    def __init__(self, options: Options, model: ModelInfo) -> None:
        super().__init__(options, model)
        self._templates = ModelTemplates(model)

    def notes(self) -> list[str]:
        own = any(probed.profile.response_format for probed in self._templates)
        return [f"schemas go in the template's own `{VARIABLE}`"] if own else []

    def process(self, request: InputRequest) -> None:
        wanted = request.output.format
        if not wanted or wanted.kind not in ("json", "choice") or request.output.must_call:
            return
        described = self._described(request.chat, wanted, may_call=bool(request.output.tools))
        context = request.context_length or self.model.context_length
        # The grammar binds the reply either way, so the description is what gives way.
        if described and fits(
            replace(request, payload=described), prompt_room(request, context), self.count_tokens
        ):
            request.payload = described

    def _described(self, chat: Chat, wanted: OutputFormat, *, may_call: bool) -> Chat | None:
        """None if there is nothing to add."""
        probed = self._templates.choose(chat)
        shape = probed.profile.response_format if probed else None
        if shape and VARIABLE in chat.template_arguments:
            return None
        said = [str(each.text) for each in chat.messages if each.role in _PROMPTING_ROLES]
        purpose = "" if any(wanted.description in text for text in said) else wanted.description
        if _is_stated(wanted, said):
            return _with_note(chat, f"The format's purpose: {purpose}") if purpose else None
        if shape and wanted.kind == "json":
            own = {VARIABLE: spell_format(shape, _annotated(wanted))}
            return replace(chat, template_arguments=chat.template_arguments | own)
        return _with_note(chat, _instruction(wanted, purpose, may_call=may_call))


def _instruction(wanted: OutputFormat, purpose: str, *, may_call: bool) -> str:
    opening = "Call tools as needed. Give your final answer as" if may_call else "Reply with"
    if wanted.kind == "choice":
        return f"{opening} exactly one of these: {', '.join(map(dump, wanted.value))}"
    label = ": ".join(filter(None, (wanted.name, purpose)))
    label = f" ({label})" if label else ""
    if wanted.value == ANY_OBJECT:
        return f"{opening} a JSON object{label}."
    return f"{opening} JSON that follows this JSON Schema{label}:\n{dump(wanted.value)}"


def _annotated(wanted: OutputFormat) -> dict[str, Any]:
    """The schema with the name and description inside, since templates print nothing else."""
    schema = wanted.value if isinstance(wanted.value, dict) else {}
    own = str(schema.get("description") or "")
    description = " ".join(dict.fromkeys(filter(None, (wanted.description, own))))
    named = ({"title": wanted.name} if wanted.name else {}) | schema
    return named | ({"description": description} if description else {})


def _with_note(chat: Chat, note: str) -> Chat:
    """At the end of the last user message, so that all before it stays in the prefix cache."""
    messages = list(chat.messages)
    finished = messages[:-1] if chat.continue_final_message else messages
    places = [i for i, each in enumerate(finished) if each.role in _PROMPTING_ROLES]
    if places := [i for i in places if messages[i].role == "user"] or places:
        last = messages[places[-1]]
        messages[places[-1]] = replace(last, content=join_texts("\n\n", last.text, note))
    else:
        messages.insert(0, Message(role="system", content=note))
    return replace(chat, messages=messages)


def _is_stated(wanted: OutputFormat, said: Sequence[str]) -> bool:
    """Whether the client's own messages already tell the model."""
    if wanted.kind == "choice":
        return any(all(_has_word(text, each) for each in wanted.value) for text in said)
    if wanted.value == ANY_OBJECT:
        return any("json" in text.lower() for text in said)
    if not (texts := [_without_layout(text) for text in said if "{" in text]):
        return False
    # Libraries drop or add keys such as `title` at the top of what they paste.
    core = isinstance(wanted.value, dict) and wanted.value.get("properties")
    core = core or wanted.value
    spellings = (dump(core), json.dumps(core), json.dumps(core, sort_keys=True), repr(core))
    pasted = set(map(_without_layout, spellings))
    return any(spelling in text for text in texts for spelling in pasted)


def _without_layout(text: str) -> bytes:
    """A pattern would hold the GIL far longer."""
    return text.encode(errors="replace").translate(None, _LAYOUT)


def _has_word(text: str, word: str) -> bool:
    return word in text and bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text))

"""The render step of a chat chain."""

import secrets
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.heavy_work import work_on
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import InputProcessor, InputStage, Options
from tokenlane.pipeline.prompt import MarkedText
from tokenlane.pipeline.request import Chat, InputRequest
from tokenlane.processors.formats.detection import reasoning_format_of
from tokenlane.processors.history.schemas import plainer
from tokenlane.processors.templates.model_templates import ModelTemplates
from tokenlane.processors.templates.probed_template import ProbedTemplate
from tokenlane.processors.templates.profile import Protect, unprotected
from tokenlane.processors.templates.renderer import Bounds, OverLimit, TemplateError
from tokenlane.processors.tokenization.control_tokens import ControlTokenGuard
from tokenlane.processors.tokenization.oversize import refuse_oversize

_RESERVED = (
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
)
# Clients use the one they know, whichever the template has.
_COMMON_SWITCHES = ("enable_thinking", "thinking")


class ChatTemplateOptions(Options, frozen=True):
    guard_control_tokens: bool = True
    fuel: Annotated[int, Meta(ge=1, le=1 << 62)] = Bounds().fuel
    max_output: Annotated[int, Meta(ge=1)] = Bounds().characters


class ChatTemplate(InputProcessor):
    """Renders the conversation with the model's Jinja template."""

    stage = InputStage.RENDER
    chains = ("chat",)
    options_type = ChatTemplateOptions

    def __init__(self, options: ChatTemplateOptions, model: ModelInfo) -> None:
        super().__init__(options, model)
        self._templates = ModelTemplates(model)
        self._bounds = Bounds(options.fuel, options.max_output)
        self._reasoning = reasoning_format_of(model)
        self._guard = (
            ControlTokenGuard(model, options.max_output) if options.guard_control_tokens else None
        )
        self._protect: Protect = self._guard.protect if self._guard else unprotected

    def notes(self) -> list[str]:
        if self._templates.plain is None:
            return ["there is no chat template, so chats need --chat-template FILE or NAME"]
        notes = [
            f"{n}; requests that reach it fail" for t in self._templates for n in t.template.unknown
        ]
        if switches := self._templates.plain.profile.switches:
            notes.append(f"thinking is switched by `{'` or `'.join(switches)}`")
        notes += (
            f"`reasoning_effort` becomes `{each.variable}`, one of: {', '.join(each.levels)}"
            for each in self._templates.plain.profile.efforts
        )
        return notes

    def process(self, request: InputRequest) -> None:
        # Templates may drop parts of the assistant's turns, but of no others.
        kept = [str(each.text) for each in request.chat.messages if each.role != "assistant"]
        refuse_oversize(self.model.tokenizer, kept, request)
        try:
            with work_on(request):
                self._render(request)
        except OverLimit as error:
            message = f"The chat template went {error}."
            raise RequestError(message, param="messages", code="limit_exceeded") from None

    def _render(self, request: InputRequest) -> None:
        chat, bounds = request.chat, self._bounds
        probed = self._choose(request)
        tools, tools_json = chat.tools, msgspec.json.encode(chat.tools, enc_hook=str)
        sizes = {"tools": len(tools_json)}
        if self._guard:
            self._guard.check_growth(chat, tools_json)
            if self._guard.may_mark(tools_json):
                tools, sizes = self._guard.protect(tools), {}
        request.images = request.decoded_images(self.model.takes_images)
        said = map(self._guard.hide_mentions, chat.messages) if self._guard else chat.messages
        messages = [probed.profile.spell(message, self._protect) for message in said]
        ending = _mark_end(messages[-1]) if chat.continue_final_message else None
        variables = self._protect(self._arguments(chat, probed), False)
        variables["add_generation_prompt"] = chat.add_generation_prompt
        try:
            try:
                text = probed.render(messages, bounds, sizes, tools=tools, **variables)
            except TemplateError:
                if not tools:
                    raise
                text = probed.render(messages, bounds, tools=plainer(tools), **variables)
        except TemplateError as error:
            cause = self._guard.reveal(str(error)) if self._guard else error
            raise RequestError(f"The chat template failed: {cause}", param="messages") from None
        if ending:
            text = _cut_at(ending, text)
        request.prompt = self._guard.reveal(text) if self._guard else MarkedText.trusted(text)
        if self._reasoning:
            last = chat.messages[-1]
            continued = str(last.text) if last.role == "assistant" else "."
            request.reasoning = self._reasoning.state_after(text, continued if ending else None)

    def _choose(self, request: InputRequest) -> ProbedTemplate:
        if (probed := self._templates.choose(request.chat)) is None:
            raise RequestError(
                "This model has no chat template, so it serves only /v1/completions. Start the "
                "server with --chat-template FILE or NAME to give it one.",
                param="messages",
            )
        if request.chat.tools and request.output.tools and not probed.profile.reads_tools:
            raise RequestError(
                "This model's template ignores `tools`. The operator can add `describe_tools` to "
                "its chat chain.",
                param="tools",
            )
        return probed

    def _arguments(self, chat: Chat, probed: ProbedTemplate) -> dict[str, Any]:
        """`chat_template_kwargs`, and under them whatever else says how much to think."""
        given = chat.template_arguments
        if reserved := [name for name in _RESERVED if name in given]:
            message = f"`chat_template_kwargs` cannot set `{reserved[0]}`."
            raise RequestError(message, param="chat_template_kwargs")
        effort = chat.reasoning_effort or given.get("reasoning_effort")
        switches = (*probed.profile.switches, *_COMMON_SWITCHES)
        stated = [given[name] for name in switches if isinstance(given.get(name), bool)]
        thinking = stated[0] if stated else effort != "none" if effort else None
        implied: dict[str, Any] = {}
        if thinking is not None:
            implied = dict.fromkeys(probed.profile.switches, thinking)
        if effort:
            implied["reasoning_effort"] = effort
        for known in probed.profile.efforts:
            implied.pop(known.variable, None)
            if level := known.nearest(effort and str(effort), thinking):
                implied[known.variable] = level
        return implied | given


def _mark_end(message: dict[str, Any]) -> str:
    """The trailing space shows whether the template trims the message."""
    ending = f"{secrets.token_hex(12)} "
    if isinstance(parts := message.get("content"), list) and parts:
        parts += [] if "text" in parts[-1] else [{"type": "text", "text": ""}]
        parts[-1]["text"] += ending
    else:
        message["content"] = (parts or "") + ending
    return ending


def _cut_at(ending: str, text: str) -> str:
    before, found, after = text.partition(ending.strip())
    if not found:
        raise RequestError(
            "The final message cannot be continued: the chat template does not render it.",
            param="continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()

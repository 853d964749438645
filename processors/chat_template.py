"""The render step of a chat chain."""

import secrets
from typing import Any

from tokenlane.pipeline.errors import ConfigError, RequestError
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import InputProcessor, InputStage, Options
from tokenlane.pipeline.prompt import MarkedText
from tokenlane.pipeline.request import Chat, InputRequest, Message
from tokenlane.processors.control_tokens import Guard
from tokenlane.processors.templates.renderer import Template, TemplateError

_RESERVED = (
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
)


class ChatTemplateOptions(Options, frozen=True):
    guard_control_tokens: bool = True


class ChatTemplate(InputProcessor):
    """Renders the conversation with the model's Jinja template."""

    stage = InputStage.RENDER
    chains = ("chat",)
    options_type = ChatTemplateOptions

    def __init__(self, options: ChatTemplateOptions, model: ModelInfo) -> None:
        super().__init__(options, model)
        self._guard = Guard(model) if options.guard_control_tokens else None
        source = model.chat_templates.get("default")
        try:
            self._template = None if source is None else Template(source)
        except TemplateError as error:
            raise ConfigError(f"the template cannot be compiled: {error}") from None

    def notes(self) -> list[str]:
        return [] if self._template else ["no chat template: chats need --chat-template FILE"]

    def process(self, request: InputRequest) -> None:
        chat = request.chat
        if self._template is None:
            raise RequestError(
                "This model has no chat template, so it serves only /v1/completions. Start the "
                "server with --chat-template FILE to give it one.",
                param="messages",
            )
        for name in _RESERVED:
            if name in chat.template_arguments:
                raise RequestError(
                    f"`chat_template_kwargs` cannot set `{name}`.", param="chat_template_kwargs"
                )
        messages = [self._message(message) for message in chat.messages]
        if chat.continue_final_message:
            end = f"{secrets.token_hex(12)} "
            messages[-1]["content"] += end
        variables = {
            **self.model.special_tokens,
            "documents": None,
            **self._protect(chat.template_arguments),
            "messages": messages,
            "tools": self._protect(chat.tools),
            "add_generation_prompt": chat.add_generation_prompt,
        }
        try:
            text = self._template.render(variables)
        except TemplateError as error:
            raise RequestError(f"The chat template failed: {error}", param="messages") from None
        if chat.continue_final_message:
            text = text[: text.rindex(end)]
        request.prompt = self._guard.reveal(text) if self._guard else MarkedText.trusted(text)

    def _protect(self, value: Any, assistant: bool = False) -> Any:
        return self._guard.protect(value, assistant=assistant) if self._guard else value

    def _message(self, message: Message) -> dict[str, Any]:
        return {"role": message.role, "content": self._protect(message.content)}

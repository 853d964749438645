"""The operator's system prompt."""

from typing import Literal

from tokenlane.pipeline.processor import InputProcessor, InputStage, Options
from tokenlane.pipeline.prompt import join_texts
from tokenlane.pipeline.request import INSTRUCTING_ROLES, InputRequest, Message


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

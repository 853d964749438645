"""Gives equal conversations one spelling."""

from tokenlane.pipeline.processor import InputProcessor, InputStage
from tokenlane.pipeline.request import InputRequest


class NormalizeText(InputProcessor):
    """Joins text parts with a newline, and removes empty arrays."""

    stage = InputStage.MESSAGES
    chains = ("chat",)

    def process(self, request: InputRequest) -> None:
        chat = request.chat
        chat.tools = chat.tools or None
        for message in chat.messages:
            message.tool_calls = message.tool_calls or None
            if isinstance(message.content, list):
                message.content = message.text if message.content else None

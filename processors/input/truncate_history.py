"""Chats that outgrow the context."""

from tokenlane.pipeline.processor import InputProcessor, InputStage
from tokenlane.pipeline.request import InputRequest
from tokenlane.pipeline.truncation import drop_oldest_turns


class TruncateHistory(InputProcessor):
    """Drops the oldest turns of a chat that does not fit the context."""

    stage = InputStage.MESSAGES
    chains = ("chat",)

    def process(self, request: InputRequest) -> None:
        context = request.context_length or self.model.context_length
        drop_oldest_turns(request, context, self.count_tokens)
